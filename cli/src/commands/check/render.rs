//! The three outputs of `check`.

use std::fmt::Write;

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use moorline_model::text::quoting::truncate;
use serde_json::{Value, json};

use super::judge::{Judged, Located, Results};
use crate::output::printable;

/// Minified JSON is one line.
const MAX_LINE: usize = 200;

fn subject(judged: &Judged<'_>) -> String {
    format!("{} {}/{}", judged.workload.kind.name(), judged.workload.metadata.namespace, judged.workload.name())
}

fn with_subjects<'a>(results: &'a Results<'a>) -> impl Iterator<Item = (Option<String>, &'a Located<'a>)> {
    let owned = results
        .workloads
        .iter()
        .flat_map(|judged| judged.findings.iter().map(|located| (Some(subject(judged)), located)));
    owned.chain(results.loose.iter().map(|located| (None, located)))
}

pub fn text(results: &Results<'_>, colour: bool) -> String {
    let renderer = if colour { Renderer::styled() } else { Renderer::plain() };
    let mut text = String::new();
    for (subject, located) in with_subjects(results) {
        let _ = writeln!(text, "{}\n", diagnostic(&renderer, subject, located));
    }
    let rows: Vec<_> =
        results.workloads.iter().map(|judged| (printable(&subject(judged)), &judged.assessment)).collect();
    let width = rows.iter().map(|(subject, _)| subject.len()).max().unwrap_or(0).min(80);
    for (subject, assessment) in rows {
        let names = if assessment.identity.is_empty() {
            String::new()
        } else {
            format!(", as {}", assessment.identity.join(" and "))
        };
        let _ = writeln!(text, "{subject:width$}  {}{names}", assessment.verdict.as_str());
    }
    let errors = results.findings().filter(|located| located.finding.is_error()).count();
    let counted = |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let (workloads, warnings) =
        (counted(results.workloads.len(), "workload"), counted(results.findings().count() - errors, "warning"));
    let _ = writeln!(text, "{workloads}, {}, {warnings}", counted(errors, "error"));
    text
}

fn diagnostic(renderer: &Renderer, subject: Option<String>, Located { finding, spots }: &Located<'_>) -> String {
    let message = printable(&finding.message);
    let (headline, detail) = message.split_once('\n').unwrap_or((&message, ""));
    let level = if finding.is_error() { Level::ERROR } else { Level::WARNING };
    let snippets = spots.iter().enumerate().map(|(index, (source, line))| {
        // A line that only opens a block says little without the next.
        let first = truncate(source.line(*line), MAX_LINE);
        let more = if first.trim_end().ends_with(':') { truncate(source.line(line + 1), MAX_LINE) } else { "" };
        let kind = if index == 0 { AnnotationKind::Primary } else { AnnotationKind::Context };
        let end = first.trim_end().len();
        let mark = kind.span((first.len() - first.trim_start().len()).min(end)..end);
        let shown = format!("{first}\n{more}");
        Snippet::source(shown.strip_suffix('\n').unwrap_or(&shown).to_owned())
            .line_start(*line)
            .path(&source.name)
            .fold(false)
            .annotation(mark)
    });
    let notes = [
        subject.map(|subject| printable(&format!("in {subject}"))),
        Some(detail.to_owned()).filter(|detail| !detail.is_empty()),
    ];
    let group = Group::with_title(level.primary_title(headline).id(finding.code.as_str()))
        .elements(snippets)
        .elements(notes.into_iter().flatten().map(|note| Level::NOTE.message(note)))
        .element(Level::HELP.with_name("fix").message(printable(&finding.fix)));
    renderer.render(&[group])
}

pub fn json(results: &Results<'_>) -> String {
    let finding = |Located { finding, spots }: &Located<'_>| {
        let (file, line) = spots.first().map(|(source, line)| (&source.name, line)).unzip();
        json!({"code": finding.code, "severity": finding.code.severity(), "message": finding.message,
            "fix": finding.fix, "file": file, "line": line})
    };
    let workload = |Judged { workload, assessment, findings }: &Judged<'_>| {
        json!({
            "namespace": workload.metadata.namespace,
            "kind": workload.kind.name(),
            "name": workload.name(),
            "verdict": assessment.verdict.as_str(),
            "services": assessment.services,
            "identity": assessment.identity,
            "findings": findings.iter().map(finding).collect::<Value>(),
        })
    };
    let mut all = json!({});
    all["workloads"] = results.workloads.iter().map(workload).collect();
    if !results.loose.is_empty() {
        all["findings"] = results.loose.iter().map(finding).collect();
    }
    format!("{all:#}\n")
}

/// Workflow commands. Escaping keeps users' text from starting one of its own.
pub fn github(results: &Results<'_>) -> String {
    let data = |text: &str| printable(text).replace('%', "%25").replace('\n', "%0A");
    let property = |text: &str| data(text).replace(':', "%3A").replace(',', "%2C");
    let command = |(subject, Located { finding, spots }): (Option<String>, &Located<'_>)| {
        let place = spots
            .first()
            .map(|(source, line)| format!("file={},line={line},", property(source.name.trim_start_matches("./"))));
        let title = property(&format!(
            "{}{}",
            finding.code.as_str(),
            subject.map(|subject| format!(" in {subject}")).unwrap_or_default()
        ));
        let message = data(&format!("{}\nfix: {}", finding.message, finding.fix));
        format!("::{} {}title={title}::{message}\n", finding.code.severity(), place.unwrap_or_default())
    };
    with_subjects(results).map(command).collect()
}
