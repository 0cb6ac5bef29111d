//! OpenShift lets a pod run only under the user ids of its namespace's range.

use std::{collections::HashSet, ops::RangeInclusive};

use crate::{
    contract::{keys, user_ids::UserIds},
    kubernetes::{Meta, Pod},
};

/// The last three ids of the range that the pod's own containers do not use, or the usual ids where there is no range.
/// OpenShift gives its first id to containers that name none.
pub fn user_ids(pod: &Pod, namespace: Option<&Meta>) -> UserIds {
    let written = namespace.and_then(|namespace| namespace.annotation(keys::OPENSHIFT_UID_RANGE));
    let Some(range) = written.and_then(parse_range) else { return UserIds::default() };

    let mut taken = HashSet::from([*range.start()]);
    for container in pod.all_containers().filter(|container| !container.is_ours()) {
        taken.extend(pod.user_of(container));
        taken.extend(container.security_context.run_as_group.or(pod.spec.security_context.run_as_group));
    }
    let free: Vec<i64> = range.rev().filter(|id| !taken.contains(id)).take(3).collect();
    match free[..] {
        [init, sidecar, wait] => UserIds { sidecar, init, wait },
        _ => UserIds::default(),
    }
}

/// Reads `FIRST/COUNT` or `FIRST-LAST`.
fn parse_range(text: &str) -> Option<RangeInclusive<i64>> {
    let number = |digits: &str| digits.trim().parse::<i32>().ok().map(i64::from);
    let (first, last) = match text.split_once('/') {
        Some((first, count)) => (number(first)?, number(first)? + number(count)? - 1),
        None => {
            let (first, last) = text.split_once('-')?;
            (number(first)?, number(last)?)
        }
    };
    // Kubernetes takes no higher id.
    if first > 0 && last <= i32::MAX.into() { Some(first..=last) } else { None }
}
