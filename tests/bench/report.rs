//! The rows of all parts, as a table and a chart.

use std::{fmt::Write as _, io::Write, path::PathBuf};

use serde_json::{Value, json};

#[derive(Clone, Copy)]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
    /// The row only explains another. Less is better in it.
    None,
}

fn file(name: &str) -> PathBuf {
    moorline_tests::repository().join("target/bench").join(name)
}

pub fn quantile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() - 1) as f64 * share).round() as usize]
}

pub fn median(samples: &[f64]) -> f64 {
    quantile(samples, 0.5)
}

/// Rounds to three significant figures.
fn figure(value: f64) -> String {
    let decimals = (2.0 - value.abs().log10().floor()).clamp(0.0, 3.0) as usize;
    format!("{value:.decimals$}")
}

pub fn spread(samples: &[f64]) -> String {
    let [low, middle, high] = [0.0, 0.5, 1.0].map(|share| figure(quantile(samples, share)));
    if low == high { middle } else { format!("{middle} ({low}–{high})") }
}

/// Each sample is one round's figure.
pub fn record(what: &str, ours: &[f64], beside: &str, theirs: &[f64], target: Target) {
    let ratio = median(ours) / median(theirs);
    let (goal, margin) = match target {
        Target::AtMost(limit) => (format!("≤ {limit}"), Some(limit / ratio)),
        Target::AtLeast(limit) => (format!("≥ {limit}"), Some(ratio / limit)),
        Target::None => (String::new(), None),
    };
    let missed = if margin.is_some_and(|margin| margin < 1.0) { ", **missed**" } else { "" };
    let line =
        format!("| {what} | {} | {beside} | {} | {} | {goal}{missed} |", spread(ours), spread(theirs), figure(ratio));
    add_row(what, &line, margin);
}

/// A peer's name, with its figure from each round.
pub type Contender<'a> = (&'a str, &'a [f64]);

/// Records our figures beside those of the peer that does best, and prints the other peers' too.
pub fn record_beside_the_best(what: &str, ours: &[f64], peers: &[Contender<'_>], target: Target) {
    let by_median = |left: &&Contender<'_>, right: &&Contender<'_>| median(left.1).total_cmp(&median(right.1));
    let best = match target {
        Target::AtLeast(_) => peers.iter().max_by(by_median),
        Target::AtMost(_) | Target::None => peers.iter().min_by(by_median),
    };
    let (name, figures) = best.unwrap();
    record(what, ours, name, figures, target);
    for (name, figures) in peers {
        println!("    {name}: {}", spread(figures));
    }
}

/// For a peer that only the user can supply. `variables` are those that would name it.
pub fn record_not_run(what: &str, beside: &str, variables: &str) {
    add_row(what, &format!("| {what} | | {beside} | **not run**: it needs {variables} | | |"), None);
}

fn add_row(what: &str, line: &str, margin: Option<f64>) {
    println!("{line}");
    let mut rows = std::fs::File::options().create(true).append(true).open(file("rows.jsonl")).unwrap();
    writeln!(rows, "{}", json!({"what": what, "line": line, "margin": margin})).unwrap();
}

pub fn publish() {
    let rows: Vec<Value> =
        std::fs::read_to_string(file("rows.jsonl")).unwrap().lines().map(|row| row.parse().unwrap()).collect();
    println!("| What | Moorline | Beside | Its figure | Ratio | Target |\n|---|---|---|---|---|---|");
    for row in &rows {
        println!("{}", moorline_tests::text(&row["line"]));
    }

    let bars: Vec<(&str, f64)> =
        rows.iter().filter_map(|row| Some((row["what"].as_str()?, row["margin"].as_f64()?))).collect();
    let zero = 760.0;
    let height = 60 + bars.len() * 22;
    let mut chart = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 1020 {height}" font-family="sans-serif" font-size="13">
<rect width="1020" height="{height}" fill="#fff"/>
<text x="{zero}" y="22" text-anchor="middle">short of the target ◂ ▸ beyond it (times, on a log scale)</text>
<path d="M{zero} 32V{}" stroke="#444"/>
"##,
        height - 12
    );
    for (index, (what, margin)) in bars.into_iter().enumerate() {
        let what = what.replace('`', "");
        let y = 40 + index * 22;
        let width = (margin.log2() * 60.0).clamp(-190.0, 190.0);
        let (colour, end, anchor) = if margin < 1.0 { ("#c4541a", -5.0, "end") } else { ("#2166ac", 5.0, "start") };
        let _ = writeln!(
            chart,
            r#"<text x="10" y="{0}">{what}</text><rect x="{1:.0}" y="{y}" width="{2:.0}" height="15" fill="{colour}"/><text x="{3:.0}" y="{0}" text-anchor="{anchor}">{margin:.2}</text>"#,
            y + 12,
            zero + width.min(0.0),
            width.abs(),
            zero + width + end,
        );
    }
    std::fs::write(file("performance.svg"), chart + "</svg>\n").unwrap();
    println!("\nThe chart is in target/bench/performance.svg.");
}
