//! What must hold among the top-level modules of one crate.

use std::collections::{BTreeMap, BTreeSet};

/// A newcomer can still take in a list of this length at a glance.
const MAX_MODULES: usize = 14;

/// For each top-level module, what it and the modules below it name in the crate's root.
pub type Uses = BTreeMap<String, BTreeSet<String>>;

pub fn faults(uses: &Uses) -> Vec<String> {
    let mut faults = Vec::new();
    if uses.len() > MAX_MODULES {
        faults.push(format!("{} top-level modules are more than {MAX_MODULES}; group some in a folder", uses.len()));
    }

    // A re-export would hide which module is used, and with it a circle.
    for (module, names) in uses {
        for name in names.iter().filter(|name| !uses.contains_key(*name)) {
            faults.push(format!("{module} uses crate::{name}; name the module that defines it"));
        }
    }

    let mut outside_any_circle = BTreeSet::new();
    for module in uses.keys() {
        if let Some(circle) = find_circle(module, uses, &mut Vec::new(), &mut outside_any_circle) {
            faults.push(format!("these modules use each other in a circle: {}", circle.join(" -> ")));
            break;
        }
    }
    faults
}

/// A depth-first search. `path` holds the modules that led to `module`.
fn find_circle<'a>(
    module: &'a str,
    uses: &'a Uses,
    path: &mut Vec<&'a str>,
    outside_any_circle: &mut BTreeSet<&'a str>,
) -> Option<Vec<&'a str>> {
    if let Some(start) = path.iter().position(|earlier| *earlier == module) {
        return Some([&path[start..], &[module]].concat());
    }
    if outside_any_circle.contains(module) {
        return None;
    }

    path.push(module);
    for used in uses.get(module).into_iter().flatten() {
        if used != module
            && let Some(circle) = find_circle(used, uses, path, outside_any_circle)
        {
            return Some(circle);
        }
    }
    path.pop();
    outside_any_circle.insert(module);
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn faults_of(modules: &[(&str, &[&str])]) -> Vec<String> {
        let mut uses = Uses::new();
        for (module, used) in modules {
            uses.insert(module.to_string(), used.iter().map(ToString::to_string).collect());
        }
        faults(&uses)
    }

    #[test]
    fn layers_pass_even_where_two_modules_share_a_third() {
        assert!(faults_of(&[("a", &["a", "b", "c"]), ("b", &["c"]), ("c", &[])]).is_empty());
    }

    #[test]
    fn a_circle_is_named_without_the_modules_that_only_lead_to_it() {
        let faults = faults_of(&[("a", &["b"]), ("b", &["c"]), ("c", &["d"]), ("d", &["b"])]);
        assert_eq!(faults, ["these modules use each other in a circle: b -> c -> d -> b"]);
    }

    #[test]
    fn a_re_export_is_refused() {
        assert_eq!(faults_of(&[("a", &["Client"])]), ["a uses crate::Client; name the module that defines it"]);
    }

    #[test]
    fn one_module_too_many_is_refused() {
        let uses: Uses = (0..=MAX_MODULES).map(|number| (format!("m{number}"), BTreeSet::new())).collect();
        assert_eq!(faults(&uses), ["15 top-level modules are more than 14; group some in a folder"]);
    }
}
