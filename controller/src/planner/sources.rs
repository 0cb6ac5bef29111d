//! The sources of entries. Each says what it wants in the catalog, and leaves the writing to the reconciler.

pub(super) mod address_index;
pub(super) mod assignments;
pub(super) mod catalog_only;
pub(super) mod cluster_ip_names;
pub(super) mod exports;
pub(super) mod pods;
