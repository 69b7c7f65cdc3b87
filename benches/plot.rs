//! Draws `docs/link.svg` from the table of step times in `docs/performance.md`.
//!
//! ```sh
//! cargo bench --bench plot
//! ```

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use plotters::prelude::*;

const TABLE_START: &str = "| Step, ms |";
/// Okabe and Ito's colours, which people with colour blindness can tell apart.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 0, 0),
    RGBColor(213, 94, 0),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(0, 114, 178),
    RGBColor(204, 121, 167),
];

fn main() -> Result<()> {
    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs");
    let page = fs::read_to_string(docs.join("performance.md"))?;
    let table = &page[page.find(TABLE_START).context("the table is missing")?..];
    let mut rows = table
        .lines()
        .take_while(|line| line.starts_with('|'))
        .map(|line| {
            let cells = line.trim_matches('|').split('|');
            cells
                .map(|cell| cell.trim().trim_matches('`'))
                .collect::<Vec<_>>()
        });
    let links = rows.next().context("the table has no head")?.split_off(1);

    let path = docs.join("link.svg");
    let area = SVGBackend::new(&path, (760, 440)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .margin(16)
        .margin_right(40)
        .x_label_area_size(48)
        .y_label_area_size(64)
        .build_cartesian_2d(0..links.len() - 1, (30.0..3000.0).log_scale())?;
    chart
        .configure_mesh()
        .label_style(("sans-serif", 16))
        .light_line_style(BLACK.mix(0.05))
        .x_labels(links.len())
        .x_label_formatter(&|&index| links[index].into())
        .y_label_formatter(&|ms| format!("{ms:.0}"))
        .x_desc("Link speed, each way")
        .y_desc("Milliseconds per step")
        .draw()?;

    // The delayed rows come last, and would crowd the picture.
    for (row, colour) in rows.skip(1).zip(COLOURS) {
        let times = row[1..]
            .iter()
            .map(|cell| cell.replace(',', "").parse::<f64>());
        let times = times.collect::<Result<Vec<_>, _>>()?;
        let style = colour.filled().stroke_width(2);
        chart
            .draw_series(LineSeries::new(times.into_iter().enumerate(), style).point_size(3))?
            .label(row[0])
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend
        .position(SeriesLabelPosition::UpperRight)
        .label_font(("sans-serif", 16));
    legend.background_style(WHITE).border_style(BLACK).draw()?;
    Ok(area.present()?)
}
