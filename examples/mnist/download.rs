//! Fetches the MNIST files and verifies them.

use std::fs;
use std::io::{self, Read};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};

use crate::data::FILE_NAMES;
use crate::idx;

const MIRRORS: [&str; 2] = [
    "https://storage.googleapis.com/cvdf-datasets/mnist",
    "https://ossci-datasets.s3.amazonaws.com/mnist",
];

/// In the order of `FILE_NAMES`. Of the unpacked files, since copies are gzipped in different ways.
const SHA256: [&str; 4] = [
    "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
];

/// The largest file unpacks to 47 MB.
const MAX_BYTES: u64 = 64 << 20;

pub fn fetch_all(folder: &Path, mirror: Option<&str>) -> Result<()> {
    fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let mirrors = mirror.map_or(MIRRORS.to_vec(), |mirror| vec![mirror]);
    for (name, sha256) in FILE_NAMES.iter().zip(SHA256) {
        fetch(folder, &format!("{name}.gz"), sha256, &mirrors)?;
    }
    Ok(())
}

/// Keeps a file that is already right, and never leaves a partial or wrong one.
fn fetch(folder: &Path, name: &str, sha256: &str, mirrors: &[&str]) -> Result<()> {
    let path = folder.join(name);
    if let Ok(bytes) = fs::read(&path) {
        let refusal = || {
            format!(
                "{} is there, but is not MNIST's; move it away to download",
                path.display()
            )
        };
        return verify(&bytes, sha256).with_context(refusal);
    }
    let mut failures = String::new();
    for mirror in mirrors {
        let url = format!("{}/{name}", mirror.trim_end_matches('/'));
        eprintln!("Downloading {url}");
        match get(&url).and_then(|bytes| verify(&bytes, sha256).map(|()| bytes)) {
            Ok(bytes) => {
                let partial = path.with_extension("partial");
                let written = fs::write(&partial, bytes).and_then(|()| fs::rename(&partial, &path));
                return written.with_context(|| format!("cannot write {}", path.display()));
            }
            Err(error) => failures += &format!("\n  {url}: {error:#}"),
        }
    }
    bail!("cannot download {name}:{failures}")
}

/// A TLS stack of our own would add to the first build of everyone who never downloads.
fn get(url: &str) -> Result<Vec<u8>> {
    let output = Command::new("curl")
        .args(["--fail", "--silent", "--show-error", "--location"])
        .args(["--connect-timeout", "30", "--max-time", "600"])
        .args(["--max-filesize", &MAX_BYTES.to_string()])
        .args(["--proto", "=http,https", "--url", url])
        .output()
        .context("cannot run `curl`; install it, or fetch the file yourself")?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(output.stdout)
}

fn verify(bytes: &[u8], sha256: &str) -> Result<()> {
    let mut hasher = Sha256::new();
    io::copy(&mut idx::unpack(bytes)?.take(MAX_BYTES), &mut hasher).context("it is damaged")?;
    let found = hex::encode(hasher.finalize());
    ensure!(found == sha256, "its SHA-256 is {found}, not {sha256}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    use super::*;

    const SHA256_OF_ABC: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

    /// A local server that answers one request.
    fn serve_once(status: &'static str, body: &'static str) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            BufReader::new(&stream)
                .lines()
                .find(|line| line.as_ref().unwrap().is_empty());
            let length = body.len();
            write!(
                stream,
                "HTTP/1.1 {status}\r\nContent-Length: {length}\r\n\r\n{body}"
            )
            .unwrap();
        });
        url
    }

    #[test]
    fn bad_mirrors_are_passed_over_and_a_good_file_is_kept() {
        let folder = tempfile::tempdir().unwrap();
        let mirrors = [
            serve_once("404 Not Found", ""),
            serve_once("200 OK", "abd"),
            serve_once("200 OK", "abc"),
        ];
        fetch(
            folder.path(),
            "file.gz",
            SHA256_OF_ABC,
            &mirrors.each_ref().map(String::as_str),
        )
        .unwrap();
        fetch(folder.path(), "file.gz", SHA256_OF_ABC, &[]).unwrap();
        assert_eq!(fs::read(folder.path().join("file.gz")).unwrap(), b"abc");
    }

    #[test]
    fn a_wrong_download_leaves_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let error = fetch(
            folder.path(),
            "file.gz",
            SHA256_OF_ABC,
            &[&serve_once("200 OK", "abd")],
        )
        .unwrap_err();
        assert!(error.to_string().contains("SHA-256"), "{error}");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }

    #[test]
    fn another_file_of_the_same_name_is_not_overwritten() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("file.gz"), "mine").unwrap();
        let error = fetch(folder.path(), "file.gz", SHA256_OF_ABC, &[]).unwrap_err();
        assert!(error.to_string().contains("move it away"), "{error}");
        assert_eq!(fs::read(folder.path().join("file.gz")).unwrap(), b"mine");
    }
}
