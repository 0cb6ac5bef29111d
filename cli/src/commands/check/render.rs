//! The three outputs of `check`.

use annotate_snippets::{Annotation, AnnotationKind, Group, Level, Renderer, Snippet};
use moorline_model::text::quoting::truncate;
use serde_json::{Value, json};

use super::judge::{Judged, Located, Results};
use crate::{
    inventory::{Inventory, SourceLine},
    output::{self, printable},
};

/// Minified JSON is all one line, so a line is cut at this many bytes.
const MAX_LINE: usize = 200;
/// One long name must not push every verdict off the screen.
const MAX_SUBJECT_WIDTH: usize = 80;

/// Names a workload, such as `Deployment shop/web`.
fn subject(judged: &Judged<'_>) -> String {
    format!("{} {}/{}", judged.workload.kind.name(), judged.workload.metadata.namespace, judged.workload.name())
}

pub fn text(results: &Results<'_>, colour: bool) -> String {
    let renderer = if colour { Renderer::styled() } else { Renderer::plain() };
    let mut text = String::new();
    for judged in &results.workloads {
        for located in &judged.findings {
            text += &diagnostic(&renderer, Some(&subject(judged)), located);
        }
    }
    for located in &results.others {
        text += &diagnostic(&renderer, None, located);
    }
    text + &verdict_table(results) + &totals(results)
}

fn verdict_table(results: &Results<'_>) -> String {
    let subjects: Vec<String> = results.workloads.iter().map(|judged| printable(&subject(judged))).collect();
    let width = subjects.iter().map(String::len).max().unwrap_or(0).min(MAX_SUBJECT_WIDTH);
    let mut table = String::new();
    for (subject, Judged { assessment, .. }) in subjects.iter().zip(&results.workloads) {
        table += &format!("{subject:width$}  {}", assessment.verdict.as_str());
        if !assessment.identity.is_empty() {
            table += &format!(", as {}", assessment.identity.join(" and "));
        }
        table.push('\n');
    }
    table
}

fn totals(results: &Results<'_>) -> String {
    let counted = |count: usize, noun: &str| if count == 1 { format!("1 {noun}") } else { format!("{count} {noun}s") };
    let errors = results.findings().filter(|located| located.finding.is_error()).count();
    let warnings = results.findings().count() - errors;
    format!(
        "{}, {}, {}\n",
        counted(results.workloads.len(), "workload"),
        counted(errors, "error"),
        counted(warnings, "warning")
    )
}

/// One finding with its lines, as a compiler would show it.
fn diagnostic(renderer: &Renderer, subject: Option<&str>, Located { finding, lines }: &Located<'_>) -> String {
    let message = printable(&finding.message);
    let (headline, detail) = message.split_once('\n').unwrap_or((&message, ""));
    let level = if finding.is_error() { Level::ERROR } else { Level::WARNING };

    let mut group = Group::with_title(level.primary_title(headline).id(finding.code.as_str()));
    for (index, line) in lines.iter().enumerate() {
        group =
            group.element(snippet(*line, if index == 0 { AnnotationKind::Primary } else { AnnotationKind::Context }));
    }
    if let Some(subject) = subject {
        group = group.element(Level::NOTE.message(printable(&format!("in {subject}"))));
    }
    if !detail.is_empty() {
        group = group.element(Level::NOTE.message(detail));
    }
    group = group.element(Level::HELP.with_name("fix").message(printable(&finding.fix)));
    renderer.render(&[group]) + "\n\n"
}

fn snippet(SourceLine { source, number }: SourceLine<'_>, kind: AnnotationKind) -> Snippet<'_, Annotation<'_>> {
    let line = truncate(source.line(number), MAX_LINE);
    let next_line = truncate(source.line(number + 1), MAX_LINE);
    // A line that only opens a block says little without the next.
    let opens_a_block = line.trim_end().ends_with(':');
    let shown = if opens_a_block && !next_line.is_empty() { format!("{line}\n{next_line}") } else { line.into() };

    let end = line.trim_end().len();
    let indent = line.len() - line.trim_start().len();
    Snippet::source(shown).line_start(number).path(&source.name).fold(false).annotation(kind.span(indent.min(end)..end))
}

pub fn json(results: &Results<'_>, inventory: &Inventory<'_>) -> String {
    let mut all = json!({});
    all["workloads"] = results.workloads.iter().map(|judged| workload_json(judged, inventory)).collect();
    if !results.others.is_empty() {
        all["findings"] = results.others.iter().map(finding_json).collect();
    }
    format!("{all:#}\n")
}

fn workload_json(Judged { workload, assessment, findings }: &Judged<'_>, inventory: &Inventory<'_>) -> Value {
    json!({
        "namespace": workload.metadata.namespace,
        "kind": workload.kind.name(),
        "name": workload.name(),
        "verdict": assessment.verdict.as_str(),
        "services": inventory.all_counting_services(workload),
        "identity": assessment.identity,
        "findings": findings.iter().map(finding_json).collect::<Value>(),
    })
}

fn finding_json(Located { finding, lines }: &Located<'_>) -> Value {
    let mut json = output::finding_json(finding);
    json["file"] = json!(lines.first().map(|line| &line.source.name));
    json["line"] = json!(lines.first().map(|line| line.number));
    json
}

/// Workflow commands, with which GitHub Actions annotates a pull request.
pub fn github(results: &Results<'_>) -> String {
    let mut text = String::new();
    for judged in &results.workloads {
        for located in &judged.findings {
            text += &workflow_command(Some(&subject(judged)), located);
        }
    }
    for located in &results.others {
        text += &workflow_command(None, located);
    }
    text
}

fn workflow_command(subject: Option<&str>, Located { finding, lines }: &Located<'_>) -> String {
    let place = match lines.first() {
        Some(line) => {
            format!("file={},line={},", escape_property(line.source.name.trim_start_matches("./")), line.number)
        }
        None => String::new(),
    };
    let mut title = finding.code.as_str().to_owned();
    if let Some(subject) = subject {
        title += &format!(" in {subject}");
    }
    let message = escape_message(&format!("{}\nfix: {}", finding.message, finding.fix));
    format!("::{} {place}title={}::{message}\n", finding.code.severity(), escape_property(&title))
}

/// Without this, users' text could start a workflow command of its own.
fn escape_message(text: &str) -> String {
    printable(text).replace('%', "%25").replace('\n', "%0A")
}

fn escape_property(text: &str) -> String {
    escape_message(text).replace(':', "%3A").replace(',', "%2C")
}
