# An invented /slurm/scripts/config.yaml, abridged.
project: lab
slurm_cluster_name: t
bucket_path: gs://t12345/t-files
cloud_parameters: {no_comma_params: false, resume_timeout: 500, tree_width: null}
nodeset:
  a:
    nodeset_name: a
    node_count_static: 1
    node_count_dynamic_max: 3
    node_conf: {}
    instance_template: https://www.googleapis.com/compute/v1/projects/lab/global/instanceTemplates/t-compute-a-20260101
    zone_policy_allow: [us-central1-a, us-central1-b]
    zone_policy_deny: [us-central1-b]
    zone_target_shape: ANY_SINGLE_ZONE
    reservation_name: projects/lab/reservations/res1
    future_reservation: ''
    dws_flex: {enabled: false, max_run_duration: 604800, use_job_duration: false, use_bulk_insert: false}
    enable_placement: false
    maintenance_interval: PERIODIC
nodeset_tpu:
  v5: {nodeset_name: v5}
partitions:
  mpi:
    partition_name: mpi
    partition_nodeset: [a]
    partition_nodeset_dyn: []
    enable_job_exclusive: false
    partition_conf: {SuspendTime: '-1', SuspendTimeout: 120, Default: 'YES', MaxNodes: null}
