//! Loads the digits, and builds the model that the flags ask for.

use crate::args::{Args, Backward, Network};
use crate::common::{Example, Job, Shared, Trained};
use crate::conv::ConvNet;
use crate::data::Mnist;
use crate::model::Mlp;
use crate::{download, train};

impl Example for Args {
    type Data = Mnist;

    fn shared(&self) -> &Shared {
        &self.shared
    }

    fn download(&self) -> anyhow::Result<()> {
        match self.data_folder().filter(|_| self.download) {
            Some(folder) => download::fetch_all(&folder, self.mirror.as_deref()),
            None => Ok(()),
        }
    }

    fn load(&self) -> anyhow::Result<Mnist> {
        let is_float = self.linear.precision().is_none();
        anyhow::ensure!(
            is_float || self.model == Network::Mlp,
            "--linear is for --model mlp"
        );
        anyhow::ensure!(
            !is_float || self.backward == Backward::Float,
            "--backward needs integer layers; add --linear int8"
        );
        Mnist::load(self.data_folder())
    }

    fn describe(&self, mnist: &Mnist) -> String {
        let sizes = format!(
            "{} training and {} test digits",
            mnist.train.len(),
            mnist.test.len()
        );
        let data = match &mnist.folder {
            Some(folder) => format!("MNIST from {}: {sizes}.", folder.display()),
            None => format!(
                "This is the bundled MNIST sample: {sizes}. For the full set, pass --download or --data DIR."
            ),
        };
        format!(
            "{data}\nLayers: {}.",
            format!("{:?}", self.linear).to_lowercase()
        )
    }

    fn train(&self, job: &Job<Mnist>) -> Trained {
        match self.model {
            Network::Mlp => {
                let precision = self.linear.precision().zip(Some(self.backward.into()));
                train(self, job, Mlp::new(precision, job.device))
            }
            Network::Conv => train(self, job, ConvNet::new(job.device)),
        }
    }
}
