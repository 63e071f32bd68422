//! Tables for a terminal or a Markdown page.

use std::fmt::Write;

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Json,
    Markdown,
    Pretty,
}

pub(super) fn json(value: &impl Serialize) -> String {
    serde_json::to_string_pretty(value).expect("reports have only strings for keys") + "\n"
}

/// A blank line and then the table, or nothing if it has no rows.
pub(super) fn table<const N: usize>(
    format: Format,
    headings: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let mut rows: Vec<[String; N]> = [headings.map(String::from)].into_iter().chain(rows).collect();
    if rows.len() == 1 {
        return String::new();
    }
    let mut text = String::from("\n");
    if format == Format::Markdown {
        rows.insert(1, headings.map(|_| "---".into()));
        for row in rows {
            let _ = writeln!(text, "| {} |", row.map(|cell| inert(&cell)).join(" | "));
        }
        return text;
    }
    // One very long cell must not pad every other row to its width.
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count().min(60)).max();
    let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
    for row in &rows {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        let _ = writeln!(text, "{}", cells.collect::<String>().trim_end());
    }
    text
}

/// Escapes whatever Markdown or HTML would act on.
fn inert(cell: &str) -> String {
    let mut text = String::new();
    for character in cell.chars() {
        if "\\`*_[]<>|&!~$@".contains(character) {
            text.push('\\');
        }
        text.push(character);
    }
    text
}
