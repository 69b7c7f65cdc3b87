//! Reads labelled texts from CSV or JSON Lines.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};
use unicode_normalization::UnicodeNormalization;

use super::pretrained::read_text;

#[derive(clap::Args)]
pub struct Source {
    /// The labelled texts: .csv or .tsv with a header, or .jsonl with an object on each line.
    #[arg(long, value_name = "FILE")]
    pub data: PathBuf,
    /// The column or key of the text, in any letter case.
    #[arg(long, default_value = "text")]
    pub text_column: String,
    /// The column or key of the label.
    #[arg(long, default_value = "label")]
    pub label_column: String,
    /// What lies between a table's cells. [default: a comma, or a tab in .tsv]
    #[arg(long)]
    pub delimiter: Option<char>,
}

#[derive(Debug, PartialEq)]
pub struct Labelled {
    /// In alphabetical order.
    pub labels: Vec<String>,
    /// Each with the number of its label.
    pub texts: Vec<(String, usize)>,
}

/// A line's number, its text and its label.
type Row = (u64, [String; 2]);

impl Source {
    pub fn read(&self) -> Result<Labelled> {
        let (text, extension) = (
            read_text(&self.data)?,
            self.data.extension().unwrap_or_default(),
        );
        let rows = match extension.to_ascii_lowercase().to_str() {
            Some("csv") => self.table(&text, ','),
            Some("tsv") => self.table(&text, '\t'),
            Some("jsonl" | "ndjson") => self.objects(&text),
            _ => bail!("{} must end in .csv, .tsv or .jsonl", self.data.display()),
        };
        rows.and_then(number_labels)
            .with_context(|| format!("cannot use {}", self.data.display()))
    }

    /// Where the text and the label are among `names`.
    fn columns(&self, names: &[&str]) -> Result<[usize; 2]> {
        let find = |wanted: &str| {
            let found = Vec::from_iter(
                (0..names.len()).filter(|&at| names[at].trim().eq_ignore_ascii_case(wanted)),
            );
            ensure!(
                found.len() == 1,
                "it must have one `{wanted}`, and has {names:?}; see --text-column, --label-column and --delimiter"
            );
            Ok(found[0])
        };
        Ok([find(&self.text_column)?, find(&self.label_column)?])
    }

    fn table(&self, text: &str, usual: char) -> Result<Vec<Row>> {
        let delimiter = u8::try_from(self.delimiter.unwrap_or(usual))
            .ok()
            .filter(u8::is_ascii);
        let mut reader = csv::ReaderBuilder::new();
        reader
            .delimiter(delimiter.context("--delimiter must be in ASCII")?)
            .has_headers(false)
            .flexible(true);
        let (mut header, mut rows) = (None, Vec::new());
        for record in reader.from_reader(text.as_bytes()).into_records() {
            let record = record?;
            let (line, cells) = (
                record.position().map_or(0, csv::Position::line),
                Vec::from_iter(&record),
            );
            let Some(last) = cells.iter().rposition(|cell| !cell.trim().is_empty()) else {
                continue;
            };
            let Some((columns, width)) = header else {
                header = Some((
                    self.columns(&cells)
                        .with_context(|| format!("line {line} is the header"))?,
                    cells.len(),
                ));
                continue;
            };
            ensure!(
                last < width,
                "line {line} has more cells than the header; put quotes around a text that has the delimiter"
            );
            rows.push((
                line,
                columns.map(|at| cells.get(at).copied().unwrap_or_default().into()),
            ));
        }
        Ok(rows)
    }

    fn objects(&self, text: &str) -> Result<Vec<Row>> {
        let fields = |line: &str| {
            let object: Map<String, Value> = serde_json::from_str(line)?;
            let (names, values): (Vec<_>, Vec<_>) = object
                .iter()
                .map(|(name, value)| (name.as_str(), value))
                .unzip();
            let [text, label] = self.columns(&names)?.map(|at| match values[at] {
                Value::String(text) => Ok(text.clone()),
                value @ (Value::Number(_) | Value::Bool(_)) => Ok(value.to_string()),
                other => bail!("`{}` is {other}, and not a text or a number", names[at]),
            });
            Ok::<_, anyhow::Error>([text?, label?])
        };
        let lines = (1..)
            .zip(text.lines())
            .filter(|(_, line)| !line.trim().is_empty());
        lines
            .map(|(number, line)| {
                Ok((
                    number,
                    fields(line).with_context(|| format!("in line {number}"))?,
                ))
            })
            .collect()
    }
}

/// Two spellings with one key are more likely a slip than two labels.
fn key_of(label: &str) -> String {
    String::from_iter(label.trim().trim_end_matches('.').nfkc()).to_lowercase()
}

fn number_labels(rows: Vec<Row>) -> Result<Labelled> {
    let mut labels = BTreeMap::new();
    for (line, [text, label]) in &rows {
        let label = label.trim();
        ensure!(
            !text.trim().is_empty() && !label.is_empty(),
            "line {line} has no text or no label"
        );
        let first = *labels.entry(key_of(label)).or_insert(label);
        ensure!(
            first == label,
            "line {line} has the label `{label}`, and an earlier one has `{first}`; spell them alike"
        );
    }
    ensure!(labels.len() > 1, "it takes texts of at least two labels");
    let keys = Vec::from_iter(labels.keys().cloned());
    let number = |label: &str| keys.partition_point(|key| *key < key_of(label));
    Ok(Labelled {
        texts: rows
            .iter()
            .map(|(_, [text, label])| (text.trim().into(), number(label)))
            .collect(),
        labels: labels.into_values().map(String::from).collect(),
    })
}
