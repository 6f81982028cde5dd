# A small fleet in five shards, for the routes in shardsched.conf.
hosts:
  # In no shard's aggregate, so in the default shard.
  - name: general-01
    resources: {VCPU: {total: 32, reserved: 2, allocation_ratio: 4.0}, MEMORY_MB: 131072, DISK_GB: 1000}
    labels: {rack: r1}
  - name: general-02
    resources: {VCPU: {total: 32, reserved: 2, allocation_ratio: 4.0}, MEMORY_MB: 131072, DISK_GB: 1000}
    labels: {rack: r2}
  - name: general-03
    resources: {VCPU: {total: 32, reserved: 2, allocation_ratio: 4.0}, MEMORY_MB: 131072, DISK_GB: 1000}
    labels: {rack: r3}

  - name: ssd-01
    resources: {VCPU: {total: 64, reserved: 4, allocation_ratio: 4.0}, MEMORY_MB: 262144, DISK_GB: 2000}
    labels: {rack: r1}
    traits: [STORAGE_DISK_SSD, HW_CPU_X86_AVX2]
  - name: ssd-02
    resources: {VCPU: {total: 64, reserved: 4, allocation_ratio: 4.0}, MEMORY_MB: 262144, DISK_GB: 2000}
    labels: {rack: r2}
    traits: [STORAGE_DISK_SSD, HW_CPU_X86_AVX2]
  - name: ssd-03
    resources: {VCPU: {total: 64, reserved: 4, allocation_ratio: 4.0}, MEMORY_MB: 262144, DISK_GB: 2000}
    labels: {rack: r3}
    traits: [STORAGE_DISK_SSD, HW_CPU_X86_AVX2]

  - name: hdd-01
    resources: {VCPU: 24, MEMORY_MB: 98304, DISK_GB: 48000}
    labels: {rack: r1}
    traits: [STORAGE_DISK_HDD]
  - name: hdd-02
    resources: {VCPU: 24, MEMORY_MB: 98304, DISK_GB: 48000}
    labels: {rack: r2}
    traits: [STORAGE_DISK_HDD]
  - name: hdd-03
    resources: {VCPU: 24, MEMORY_MB: 98304, DISK_GB: 48000}
    labels: {rack: r3}
    traits: [STORAGE_DISK_HDD]

  - name: gpu-01
    resources: {VCPU: 96, MEMORY_MB: 786432, DISK_GB: 4000, VGPU: 4}
    labels: {rack: r1}
  - name: gpu-02
    resources: {VCPU: 96, MEMORY_MB: 786432, DISK_GB: 4000, VGPU: 4}
    labels: {rack: r2}
  - name: gpu-03
    resources: {VCPU: 96, MEMORY_MB: 786432, DISK_GB: 4000, VGPU: 8}
    labels: {rack: r3}

  - name: metal-01
    resources: {CUSTOM_BAREMETAL_LARGE: 1}
    labels: {rack: r1}
    attributes: {boot_mode: uefi}
  - name: metal-02
    resources: {CUSTOM_BAREMETAL_LARGE: 1}
    labels: {rack: r2}
    attributes: {boot_mode: uefi}
  - name: metal-03
    resources: {CUSTOM_BAREMETAL_LARGE: 1}
    labels: {rack: r3}
    attributes: {boot_mode: bios}

aggregates:
  - name: ssd
    hosts: [ssd-01, ssd-02, ssd-03]
    metadata: {shard: ssd}
  - name: hdd
    hosts: [hdd-01, hdd-02, hdd-03]
    # Overrides the 8 in shardsched.conf.d/hdd.conf, and can change while the workers run.
    metadata: {shard: hdd, "conf:max_instances_per_host": 6}
  - name: gpu-inference
    hosts: [gpu-01, gpu-02]
    metadata: {shard: gpu, gpu_model: l4}
  - name: gpu-training
    hosts: [gpu-03]
    metadata: {shard: gpu, gpu_model: h100, filter_tenant_id: research}
  - name: bare-metal
    hosts: [metal-01, metal-02, metal-03]
    metadata: {shard: bare-metal}
  - name: az1
    hosts: [general-01, general-02, ssd-01, ssd-02, hdd-01, hdd-02, gpu-01, gpu-02, metal-01, metal-02]
    metadata: {availability_zone: az1}
  - name: az2
    hosts: [general-03, ssd-03, hdd-03, gpu-03, metal-03]
    metadata: {availability_zone: az2}
