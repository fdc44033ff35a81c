# An invented blueprint with the cases that the Toolkit's rules make hard.
blueprint_name: lab
vars:
  project_id:
  deployment_name: 7-Fluid-Dynamics
  region: us-central1
  zone: $(vars.region)-a
  size: 1
  node_count_dynamic_max: 3
  labels: {team: cfd, tier: basic}
deployment_groups:
- group: base
  modules:
  - {id: net, source: modules/network/vpc}
- group: cluster
  modules:
  - id: Small_Nodes_For_Quick_Tests
    source: github.com/example/toolkit//community/modules/compute/schedmd-slurm-gcp-v6-nodeset?ref=v1
    use: [net]
    settings:
      machine_type: n2-standard-4
      node_count_static: $(vars.size * 2)
      zones: [us-central1-b]
      labels: {tier: test}
      node_conf: {Weight: 5}
      startup_script: 'echo $(for x in y) $(net.name)'
  - id: spot
    source: ./modules/schedmd-slurm-gcp-v6-nodeset/
    settings:
      machine_type: e2-standard-8
      enable_spot_vm: true
      advanced_machine_features: {turbo_mode: ALL_CORE_MAX}
      disk_size_gb: 200
      colour: blue
  - id: gpu
    source: community/modules/compute/schedmd-slurm-gcp-v6-nodeset
    settings: {machine_type: g2-standard-4, dws_flex: {}, placement_max_distance: 2}
  - {id: tpu, source: community/modules/compute/schedmd-slurm-gcp-v6-nodeset-tpu}
  - id: quick
    source: community/modules/compute/schedmd-slurm-gcp-v6-partition
    use: [Small_Nodes_For_Quick_Tests, spot]
    settings:
      partition_name: quick
      is_default: true
      exclusive: false
      resume_timeout: 400
      suspend_time: 120
      partition_conf: {ResumeTimeout: 900, MaxTime: "1:00:00"}
  - id: long
    source: community/modules/compute/schedmd-slurm-gcp-v6-partition
    settings:
      partition_name: gpu
      nodeset: $(flatten([gpu.nodeset]))
  - id: tpus
    source: community/modules/compute/schedmd-slurm-gcp-v6-partition
    use: [tpu]
    settings: {partition_name: tpu}
  - id: controller
    source: community/modules/scheduler/schedmd-slurm-gcp-v6-controller
    use: [net, quick, long, tpus]
    settings:
      cloud_parameters: {resume_rate: 10, slurmd_timeout: 600}
