//! The names, labels and request ids by which we know our own work again, even after a crash.

use uuid::Uuid;

use crate::policy::{Policy, Pool};

pub(super) const CLUSTER_LABEL: &str = "slurm_cluster_name";
pub(super) const ROLE_LABEL: &str = "slurm_instance_role";
pub(super) const POOL_LABEL: &str = "slurm_nodeset";
/// The serial of the request that made the VM. A group's members have none.
pub(super) const ATTEMPT_LABEL: &str = "ebbtide_attempt";

/// The infixes of `{cluster}-{pool}-{infix}-{suffix}`.
pub(super) const GROUP: &str = "flex";
pub(super) const PLACEMENT: &str = "place";
pub(super) const TEMPLATE: &str = "tmpl";
/// Ends a placement policy's name if the plain one is held by a policy of the other sort.
pub(super) const TWIN: &str = "-2";

/// The mutations of one attempt.
#[derive(Clone, Copy)]
pub(super) enum Step {
    Vms = 1,
    Placement,
    TwinPlacement,
    Template,
    Group,
}

/// The ids are recorded nowhere else, so their layout must not change between releases.
pub(super) fn request_id(cluster: &str, serial: u64, step: Step) -> Uuid {
    let high = u64::from(crc32c::crc32c(cluster.as_bytes())) << 32 | (step as u64) << 16;
    let bytes = (u128::from(high) << 64 | u128::from(serial)).to_be_bytes();
    // The version and variant fall on bits that are zero.
    uuid::Builder::from_random_bytes(bytes).into_uuid()
}

pub(super) fn resource(cluster: &str, pool: &str, infix: &str, number: u64) -> String {
    let places = std::iter::successors(Some(number), |rest| Some(rest / 36).filter(|rest| *rest > 0));
    let digits: Vec<char> = places.filter_map(|rest| char::from_digit((rest % 36) as u32, 36)).collect();
    format!("{cluster}-{pool}-{infix}-{}", digits.iter().rev().collect::<String>())
}

/// Tells cluster `a` with pool `b-c` from cluster `a-b` with pool `c`, which a name cannot.
pub(super) fn description(cluster: &str, pool: &str) -> String {
    format!("Managed by ebbtide for cluster {cluster}, pool {pool}")
}

/// The pool and number of a group, policy or template, if it is ours.
pub(super) fn owner<'a>(
    policy: &'a Policy,
    infix: &str,
    name: &str,
    described: &str,
) -> Option<(&'a Pool, u64)> {
    let pool = policy.pools.iter().find(|pool| described == description(&policy.cluster, &pool.name))?;
    let numbered = |name: &str| {
        let number = u64::from_str_radix(name.rsplit_once('-')?.1, 36).ok()?;
        (name == resource(&policy.cluster, &pool.name, infix, number)).then_some((pool, number))
    };
    numbered(name).or_else(|| numbered(name.strip_suffix(TWIN).filter(|_| infix == PLACEMENT)?))
}

/// Narrows a list to what [`owner`] might accept.
pub(super) fn filter(cluster: &str, infix: &str) -> String {
    format!("name eq \"{cluster}-.+-{infix}-.+\"")
}

/// The pool of a name like `{cluster}-{pool}-{index}`.
pub(super) fn pool_of_node<'a>(policy: &'a Policy, name: &str) -> Option<&'a Pool> {
    policy.pool(crate::names::split_node(&policy.cluster, name)?.0)
}

/// The part of a link that follows `collection`.
pub(super) fn after<'a>(link: &'a str, collection: &str) -> Option<&'a str> {
    link.split('/').skip_while(|part| *part != collection).nth(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(cluster: &str, pool: &str) -> Policy {
        let text = format!(
            "version = 1\ncluster = '{cluster}'\ncloud.project = 'p'\n[pool.{pool}]\nnode_count_static = 1\n\
             machine_type = 'c2-standard-4'\ninstance_template = 't'\nzones = ['us-central1-a']"
        );
        Policy::parse("test.toml".as_ref(), &text).unwrap().policy
    }

    #[test]
    fn request_ids_keep_their_layout() {
        let id = request_id("123456789", (1 << 53) - 1, Step::Group);
        assert_eq!(id.to_string(), "e3069283-0005-4000-801f-ffffffffffff");
    }

    #[test]
    fn a_name_is_ours_only_with_our_description() {
        let (ours, theirs) = (policy("a", "b-c"), policy("a-b", "c"));
        let (name, described) = (resource("a", "b-c", GROUP, 1295), description("a", "b-c"));
        assert_eq!(name, "a-b-c-flex-zz");
        assert_eq!(owner(&ours, GROUP, &name, &described).map(|found| found.1), Some(1295));
        assert_eq!(owner(&theirs, GROUP, &name, &described), None);
        assert_eq!(owner(&ours, PLACEMENT, &name, &described), None);
        assert_eq!(owner(&ours, GROUP, &name, ""), None);
        assert_eq!(owner(&ours, PLACEMENT, "a-b-c-place-z-2", &described).map(|found| found.1), Some(35));
    }

    #[test]
    fn only_numbered_names_are_nodes() {
        let policy = policy("a", "b-c");
        assert!(pool_of_node(&policy, "a-b-c-10").is_some());
        for name in ["a-b-c-010", "a-b-c-login", "a-b-1", "ab-c-1"] {
            assert!(pool_of_node(&policy, name).is_none(), "{name}");
        }
    }
}
