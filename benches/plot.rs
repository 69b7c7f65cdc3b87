//! Draws `docs/link.svg` from the step times in `docs/performance.md`, and `docs/loss.svg` from the
//! results in `docs/choosing.md`.
//!
//! ```sh
//! cargo bench --bench plot
//! ```

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use plotters::prelude::*;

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
    draw_step_times(&docs)?;
    draw_losses(&docs)
}

/// The cells of the table whose head begins with `start`, without the rule under its head.
fn table<'a>(page: &'a str, start: &str) -> Result<Vec<Vec<&'a str>>> {
    let lines = page[page.find(start).context("the table is missing")?..].lines();
    let cells = |line: &'a str| {
        let cells = line.trim_matches('|').split('|');
        cells.map(|cell| cell.trim().trim_matches('`')).collect()
    };
    let rows = lines.take_while(|line| line.starts_with('|'));
    Ok(rows
        .filter(|row| !row.starts_with("|-"))
        .map(cells)
        .collect())
}

fn number(cell: &str) -> Result<f64> {
    let digits = cell.replace([',', '%'], "");
    digits
        .parse()
        .with_context(|| format!("`{cell}` is no number"))
}

fn draw_losses(docs: &Path) -> Result<()> {
    let page = fs::read_to_string(docs.join("choosing.md"))?;
    let rows = table(&page, "| Task | Compression |")?;

    let path = docs.join("loss.svg");
    let area = SVGBackend::new(&path, (760, 440)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .margin(16)
        .margin_right(40)
        .x_label_area_size(48)
        .y_label_area_size(64)
        .build_cartesian_2d((0.05..150.0).log_scale(), -2.0..22.0)?;
    chart
        .configure_mesh()
        .label_style(("sans-serif", 16))
        .light_line_style(TRANSPARENT)
        .x_label_formatter(&|share| format!("{share}%"))
        .y_label_formatter(&|excess| format!("{excess:.0}%"))
        .x_desc("Bytes sent, of those of dense training")
        .y_desc("Held-out loss over dense")
        .draw()?;

    let tasks = rows[1..].chunk_by(|first, second| first[0] == second[0]);
    for (task, colour) in tasks.zip(COLOURS.into_iter().cycle().skip(1)) {
        let mark = |row: &Vec<&str>| {
            let place = (100.0 / number(row[3])?, number(row[5])?);
            let style = if row[2] == "4" {
                colour.filled()
            } else {
                colour.stroke_width(2)
            };
            Ok(Circle::new(place, 5, style))
        };
        let compressed = task.iter().filter(|row| !row[5].is_empty());
        chart
            .draw_series(compressed.map(mark).collect::<Result<Vec<_>>>()?)?
            .label(task[0][0])
            .legend(move |(x, y)| Circle::new((x + 10, y), 5, colour.filled()));
    }
    chart
        .draw_series([Circle::new((100.0, 0.0), 5, BLACK.filled())])?
        .label("Dense")
        .legend(|(x, y)| Circle::new((x + 10, y), 5, BLACK.filled()));
    let mut legend = chart.configure_series_labels();
    legend
        .position(SeriesLabelPosition::UpperRight)
        .label_font(("sans-serif", 16));
    legend.background_style(WHITE).border_style(BLACK).draw()?;
    Ok(area.present()?)
}

fn draw_step_times(docs: &Path) -> Result<()> {
    let page = fs::read_to_string(docs.join("performance.md"))?;
    let mut rows = table(&page, "| Step, ms |")?.into_iter();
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
    for (row, colour) in rows.zip(COLOURS) {
        let times = row[1..].iter().map(|cell| number(cell));
        let times = times.collect::<Result<Vec<_>>>()?;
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
