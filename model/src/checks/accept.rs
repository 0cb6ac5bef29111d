//! The annotation with which an object accepts a warning about itself. An error cannot be accepted.

use crate::{
    contract::keys,
    finding::{Code, Finding, Place, Severity},
    kubernetes::{Meta, workload::Workload},
    text::{quoting::quoted, value},
};

fn accepts(object: &Meta, code: Code) -> bool {
    object.annotation(keys::ACCEPT).is_some_and(|codes| value::list(codes).any(|listed| listed == code.as_str()))
}

/// Whether the workload that `finding` is about has accepted it, or every other object that it points at has.
/// `object` finds an object by its kind, its namespace and its name.
pub fn is_accepted<'a>(
    finding: &Finding,
    workload: Option<&Workload>,
    object: impl Fn(&str, &str, &str) -> Option<&'a Meta>,
) -> bool {
    let code = finding.code;
    if finding.is_error() {
        return false;
    }
    if workload.is_some_and(|workload| accepts(&workload.metadata, code) || accepts(&workload.template.metadata, code))
    {
        return true;
    }
    let mut points_at_any = false;
    for place in &finding.places {
        if let Place::Object { kind, namespace, name, .. } = place {
            points_at_any = true;
            if !object(kind, namespace, name).is_some_and(|object| accepts(object, code)) {
                return false;
            }
        }
    }
    points_at_any
}

/// Finds the first item of the annotation's value `codes` that accepts nothing.
pub(super) fn mistake_in(codes: &str) -> Option<Finding> {
    for listed in value::list(codes) {
        let (problem, fix) = match Code::named(listed) {
            Some(code) if code.severity() == Severity::Warning => continue,
            Some(_) => ("an error, and only a warning can be accepted", "remove it there, and apply that error's fix"),
            None => ("no finding's code", "write the code that stands in brackets before the warning"),
        };
        let message = format!("{} lists {}, which is {problem}", keys::ACCEPT, quoted(listed));
        return Some(Finding::new(Code::UnknownKey, message, fix));
    }
    None
}
