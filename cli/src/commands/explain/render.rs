//! The two outputs of `explain`.

use moorline_model::checks::call::{Explanation, State, Step};
use serde_json::{Value, json};

use crate::output::{self, Report, printable};

/// The escape codes of a terminal's colours.
const GREEN: u8 = 32;
const YELLOW: u8 = 33;
const RED: u8 = 31;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// What has been explained.
#[derive(Default)]
pub struct Subject {
    /// The pod or the workload that the user has named, such as `Deployment shop/web`.
    pub name: String,
    /// The `namespace/name` of the pod that was followed.
    pub pod: Option<String>,
    /// Why that one of a workload's pods was taken.
    pub choice: Option<String>,
    /// The call that was followed.
    pub call: Option<String>,
}

pub fn report(format: Format, subject: &Subject, explanation: &Explanation) -> Report {
    let worst = explanation.steps.iter().map(|step| step.state).max().unwrap_or(State::Ok);
    let text = match format {
        Format::Text => text(subject, explanation, worst),
        Format::Json => json(subject, explanation, worst),
    };
    Report { text, has_errors: worst == State::Broken }
}

fn text(subject: &Subject, explanation: &Explanation, worst: State) -> String {
    let mut heading = subject.choice.as_ref().map(|choice| format!("{choice}\n")).unwrap_or_default();
    heading += &subject.pod.as_ref().map_or(subject.name.clone(), |pod| format!("Pod {pod}"));
    if let Some(call) = &subject.call {
        heading += &format!(" calls {call}");
    }
    let mut text = printable(&heading) + "\n";
    text.extend(explanation.steps.iter().map(line));
    for finding in &explanation.findings {
        text += &printable(&format!("\n{finding}\n"));
    }
    if subject.call.is_some() {
        text += match worst {
            State::Ok => "\nThe call would arrive.\n",
            State::Unknown => "\nNo step is known to be broken, but those with ? are in doubt.\n",
            State::Broken => "\nThe call would not arrive.\n",
        };
    }
    text
}

fn line(Step { name, state, text }: &Step) -> String {
    let (mark, colour) = match state {
        State::Ok => ("ok    ", GREEN),
        State::Unknown => ("?     ", YELLOW),
        State::Broken => ("BROKEN", RED),
    };
    let mark = if output::wants_colour() { format!("\x1b[{colour}m{mark}\x1b[0m") } else { mark.into() };
    // Further lines of the text stand under its first.
    let text = printable(text.trim_end()).replace('\n', &format!("\n{:22}", ""));
    format!("  {mark} {name:12} {text}\n")
}

fn json(subject: &Subject, explanation: &Explanation, worst: State) -> String {
    let findings: Value = explanation.findings.iter().map(output::finding_json).collect();
    let all = json!({
        "subject": subject.name,
        "pod": subject.pod,
        "to": subject.call,
        "state": worst,
        "steps": explanation.steps,
        "findings": findings,
    });
    format!("{all:#}\n")
}
