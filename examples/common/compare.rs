//! The table and the picture of --compare.

use anyhow::Result;
use burn_compress::Compression;
use indicatif::HumanBytes;
use plotters::prelude::*;

use super::Outcome;

pub fn print_table(runs: &[(Compression, Outcome)]) {
    let score = runs[0].1.score.key.replace('_', " ");
    println!(
        "\n{:<12} {score:>16} {:>12} {:>7} {:>8}",
        "compression", "sent", "ratio", "seconds"
    );
    for (compression, outcome) in runs {
        let (score, sent) = (&outcome.score.text, HumanBytes(outcome.sent).to_string());
        let (ratio, seconds) = (outcome.ratio(), outcome.time.as_secs_f64());
        println!("{compression:<12} {score:>16} {sent:>12} {ratio:>7.1} {seconds:>8.1}");
    }
}

/// An SVG of the held-out loss against the bytes that each worker has sent.
pub fn draw(runs: &[(Compression, Outcome)]) -> Result<String> {
    // A lone worker sends nothing, and the scale is logarithmic.
    let points = |outcome: &Outcome| -> Vec<(f64, f64)> {
        let finite = outcome.curve.iter().filter(|(_, loss)| loss.is_finite());
        finite
            .map(|&(bytes, loss)| (bytes.max(1.0) / 1e6, loss))
            .collect()
    };
    let (megabytes, losses): (Vec<_>, Vec<_>) =
        runs.iter().flat_map(|(_, outcome)| points(outcome)).unzip();
    let span = |values: Vec<f64>, margin: f64| {
        let edge = |pick| values.iter().copied().reduce(pick).unwrap_or(1.0).max(1e-9);
        edge(f64::min as fn(f64, f64) -> f64) / margin..edge(f64::max) * margin
    };

    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (760, 440)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .margin(16)
        .x_label_area_size(48)
        .y_label_area_size(64)
        .build_cartesian_2d(span(megabytes, 1.3).log_scale(), span(losses, 1.02))?;
    chart
        .configure_mesh()
        .label_style(("sans-serif", 16))
        .light_line_style(TRANSPARENT)
        .x_desc("Megabytes sent by each worker")
        .y_desc("Held-out loss")
        .draw()?;
    for (index, (compression, outcome)) in runs.iter().enumerate() {
        let style = Palette9999::pick(index).filled().stroke_width(2);
        chart
            .draw_series(LineSeries::new(points(outcome), style).point_size(3))?
            .label(compression.to_string())
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend
        .position(SeriesLabelPosition::UpperRight)
        .label_font(("sans-serif", 16));
    legend.background_style(WHITE).border_style(BLACK).draw()?;
    area.present()?;
    drop((chart, area));
    Ok(svg)
}
