//! What becomes of each Toolkit setting that the policy does not hold.

pub(super) const IN_TEMPLATE: &str = "Still in force, as part of the instance template";
pub(super) const WITH_TOOLKIT: &str = "Still in force, and still the Toolkit's to manage";
pub(super) const IN_SLURM_CONF: &str =
    "Stays in Slurm's own configuration; keep its line when you replace cloud.conf";
pub(super) const NOT_KNOWN: &str = "Dropped: import does not know this setting";
pub(super) const NOT_SUPPORTED: &str = "Not supported: ebbtide manages only nodesets of Compute Engine VMs";

/// Keys of a nodeset that go into its template.
pub(super) const TEMPLATE_KEYS: &str = "access_config additional_disks additional_networks allow_automatic_updates \
    bandwidth_tier can_ip_forward confidential_instance_type disk_auto_delete disk_encryption_key \
    disk_encryption_key_service_account disk_labels disk_resource_manager_tags disk_size_gb disk_type \
    disable_public_ips enable_confidential_vm enable_oslogin enable_public_ips enable_shielded_vm guest_accelerator instance_image \
    instance_image_custom metadata min_cpu_platform on_host_maintenance resource_manager_tags \
    service_account service_account_email service_account_scopes shielded_instance_config subnetwork subnetwork_self_link tags";

const FATES: [(&str, &str); 12] = [
    (
        "startup_script network_storage",
        "Still in force: each node reads it from the Toolkit's bucket as it boots",
    ),
    ("instance_properties instance_properties_json", "Dropped: put these overrides in the instance template"),
    ("accelerator_topology", "Dropped: ebbtide makes no placement policy for a GPU domain"),
    ("maintenance_interval", "Dropped: set the maintenance interval in the instance template"),
    (
        "enable_maintenance_reservation enable_opportunistic_maintenance",
        "Replaced by ebbtide's own handling of maintenance; see `ebbtide maintenance --help`",
    ),
    (
        "zone_target_shape",
        "Replaced: zones are tried in order, and a job gets one; `best_effort = true` lifts that",
    ),
    ("spot_instance_config", "Replaced: a preempted VM is always deleted"),
    ("use_bulk_insert", "Replaced: several flex-start nodes are always one resize request"),
    ("resume_rate suspend_rate", "Replaced by 0, since a rate would split one job's nodes over many calls"),
    (
        "suspend_timeout resume_timeout",
        "Replaced: `ebbtide slurm-conf` writes it from the partitions' values",
    ),
    ("tree_width", "Stays in Slurm's own configuration, but is replaced by 65533 before Slurm 23.11"),
    (
        "topology_plugin",
        "Stays, but nothing keeps the topology up to date until you run `ebbtide slurm-conf --topology --apply`",
    ),
];

pub(super) fn of(key: &str) -> Option<&'static str> {
    FATES.iter().find(|(keys, _)| keys.split(' ').any(|known| known == key)).map(|(_, fate)| *fate)
}
