//! How nodes, hosts and cloud resources are named.

/// The name at the end of a resource's path or link.
pub fn bare_name(link: &str) -> &str {
    link.rsplit_once('/').map_or(link, |(_, name)| name)
}

/// A host's name without its domain. Slurm may know a node by either, and its VM has this one.
pub fn without_domain(name: &str) -> &str {
    name.split_once('.').map_or(name, |(host, _)| host)
}

pub fn join_node(cluster: &str, pool: &str, index: u32) -> String {
    format!("{cluster}-{pool}-{index}")
}

/// The pool and the index in `CLUSTER-POOL-INDEX`. Only the one spelling of a number counts.
pub fn split_node<'a>(cluster: &str, name: &'a str) -> Option<(&'a str, u32)> {
    let (pool, digits) = name.strip_prefix(cluster)?.strip_prefix('-')?.rsplit_once('-')?;
    let canonical = digits == "0" || !digits.starts_with(['0', '+']);
    Some((pool, digits.parse().ok().filter(|_| canonical)?))
}
