//! The hardware of a machine type: from the table if it is predefined, and from its name if it is custom.

use super::GpuModel;
use super::rows::Rows;

const TYPES: Rows = Rows(include_str!("data/types.csv"));
const CUSTOM_SERIES: [&str; 8] = ["e2", "g2", "n1", "n2", "n2d", "n4", "n4a", "n4d"];
const CUSTOM_MEMORY_STEP_MIB: u64 = 256;
const MAX_CUSTOM_VCPUS: u32 = 4096;

/// A machine type's hardware, with simultaneous multithreading as Google ships it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Machine {
    pub vcpus: u32,
    pub memory_mib: u64,
    pub threads_per_core: u32,
    pub(crate) sockets: u32,
    /// A part of a GPU counts as one, since the guest sees one device.
    pub gpus: u32,
    pub(crate) gpu_model: Option<GpuModel>,
    pub(crate) tpu_chips: u32,
    /// Those that come with the machine.
    pub local_ssds: u32,
    pub(crate) gib_per_ssd: u32,
}

impl Machine {
    /// One socket, with no accelerator and no Local SSD.
    pub(crate) const fn plain(vcpus: u32, memory_mib: u64, threads_per_core: u32) -> Machine {
        Machine {
            vcpus,
            memory_mib,
            threads_per_core,
            sockets: 1,
            gpus: 0,
            gpu_model: None,
            tpu_chips: 0,
            local_ssds: 0,
            gib_per_ssd: 375,
        }
    }
}

/// A row of the table.
#[derive(Clone, Copy)]
pub(super) struct Predefined {
    pub machine: Machine,
    pub is_arm: bool,
    pub live_migrates: bool,
}

pub(super) fn predefined(name: &str) -> Option<Predefined> {
    let [arch, vcpus, memory, threads, sockets, gpus, model, ssds, ssd_size, tpus, migrates] =
        TYPES.get(&[name])?;
    let plain = Machine::plain(vcpus.parse().ok()?, memory.parse().ok()?, threads.parse().ok()?);
    let machine = Machine {
        sockets: sockets.parse().ok()?,
        gpus: gpus.parse().ok()?,
        gpu_model: GpuModel::new(model),
        tpu_chips: tpus.parse().ok()?,
        local_ssds: ssds.parse().ok()?,
        gib_per_ssd: ssd_size.parse().ok().filter(|size| *size > 0).unwrap_or(plain.gib_per_ssd),
        ..plain
    };
    Some(Predefined { machine, is_arm: arch == "arm64", live_migrates: migrates == "true" })
}

/// A type of the same series, which stands for one that is not in the table.
pub(super) fn sibling(machine_type: &str) -> Option<Predefined> {
    let prefix = format!("{}-", series(machine_type));
    let mut names = TYPES.starting_with(&prefix).map(name_of);
    let first = names.next()?;
    predefined([first].into_iter().chain(names).find(|name| !name.ends_with("-metal")).unwrap_or(first))
}

fn name_of(row: &str) -> &str {
    row.split(',').next().unwrap_or_default()
}

/// `n2` for `n2-standard-8`. N1's custom types name no series.
pub(crate) fn series(machine_type: &str) -> &str {
    match machine_type.split('-').next().unwrap_or_default() {
        "custom" => "n1",
        series => series,
    }
}

/// The threads on each core of a type that is not in the table.
pub(crate) fn usual_threads(machine_type: &str, vcpus: u32) -> u32 {
    let sibling = sibling(machine_type).filter(|_| vcpus.is_multiple_of(2));
    sibling.map_or(2 - vcpus % 2, |row| row.machine.threads_per_core)
}

/// The hardware of a predefined or custom machine type.
pub fn machine(name: &str) -> Option<Machine> {
    predefined(name).map(|row| row.machine).or_else(|| custom(name)?.ok())
}

/// Every predefined machine type.
pub fn names() -> impl Iterator<Item = String> {
    TYPES.all().map(|row| name_of(row).to_owned())
}

/// When the table was last renewed.
pub(crate) fn table_date() -> &'static str {
    TYPES.date()
}

/// Reads `[SERIES-]custom-VCPUS-MIB[-ext]`. An error is the rule that the name breaks, and `None` is no such name.
pub(crate) fn custom(name: &str) -> Option<Result<Machine, &'static str>> {
    let series = Some(series(name)).filter(|series| CUSTOM_SERIES.contains(series))?;
    let size =
        name.strip_prefix("custom-").or_else(|| name.strip_prefix(series)?.strip_prefix("-custom-"))?;
    Some(custom_size(series, size.strip_suffix("-ext").unwrap_or(size)))
}

fn custom_size(series: &str, size: &str) -> Result<Machine, &'static str> {
    const FORM: &str = "end the name with the vCPUs and the memory in MiB, each a whole number";
    let number = |text: &str| text.parse::<u32>().ok().filter(|_| !text.starts_with(['0', '+'])).ok_or(FORM);
    let (vcpus, memory_mib) = match size.split_once('-').ok_or(FORM)? {
        // The guest of a shared-core VM sees two vCPUs.
        ("micro" | "small" | "medium", memory) if series == "e2" => (2, u64::from(number(memory)?)),
        (vcpus, memory) => (number(vcpus)?, u64::from(number(memory)?)),
    };
    let is_whole = vcpus % 2 == 0 || series == "n4a" || (series == "n1" && vcpus == 1);
    if !is_whole || vcpus > MAX_CUSTOM_VCPUS {
        return Err("give an even number of vCPUs that the series offers");
    }
    if !memory_mib.is_multiple_of(CUSTOM_MEMORY_STEP_MIB) {
        return Err("give the memory in MiB, as a multiple of 256");
    }
    if series == "g2" {
        let standard = predefined(&format!("g2-standard-{vcpus}"));
        let standard = standard.ok_or("give as many vCPUs as one of the g2-standard types has")?;
        return Ok(Machine { memory_mib, ..standard.machine });
    }
    // These are the sizes from which the predefined types span two sockets.
    let is_wide = matches!((series, vcpus), ("n2", 32..) | ("n1" | "n2d", 65..));
    let plain = Machine::plain(vcpus, memory_mib, usual_threads(series, vcpus));
    Ok(Machine { sockets: if is_wide { 2 } else { 1 }, ..plain })
}

/// A name from the Cloud TPU API, such as `v5p-32`, which stands for a slice and not for a VM.
pub(crate) fn is_tpu_slice(name: &str) -> bool {
    let (version, size) = name.split_once('-').unwrap_or_default();
    let is_version = version == "tpu7x"
        || version.strip_prefix('v').is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
    is_version && size.parse::<u32>().is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_is_found_and_its_cores_fill_its_sockets() {
        TYPES.assert_is_sound(12);
        for name in names() {
            let Machine { vcpus, threads_per_core, sockets, gpus, gpu_model, .. } = machine(&name).unwrap();
            assert!(vcpus.is_multiple_of(threads_per_core * sockets), "{name}");
            assert_eq!(gpus > 0, gpu_model.is_some(), "{name}");
            assert!(crate::machines::family(&name).is_some(), "{name}");
            assert_eq!(usual_threads(&name, vcpus), threads_per_core, "{name}");
        }
    }

    #[test]
    fn a_size_that_is_not_sold_is_unknown() {
        assert_eq!(machine("c2-standard-60").map(|m| m.memory_mib), Some(240 * 1024));
        for name in ["c2-standard-61", "c2-standard-060", "c2-standard", "c2-custom-8-8192", ""] {
            assert_eq!(machine(name), None, "{name}");
        }
    }

    #[test]
    fn a_custom_type_spells_out_its_size() {
        for (name, expected) in [
            ("n2-custom-12-49152", (12, 49_152, 2, 1, 0)),
            ("n2-custom-36-524288-ext", (36, 524_288, 2, 2, 0)),
            ("custom-1-1024", (1, 1024, 1, 1, 0)),
            ("n1-custom-4-5120", (4, 5120, 2, 1, 0)),
            ("n4a-custom-6-12288", (6, 12_288, 1, 1, 0)),
            ("e2-custom-small-3072", (2, 3072, 2, 1, 0)),
            ("g2-custom-24-110592", (24, 110_592, 2, 1, 2)),
        ] {
            let m = machine(name).unwrap();
            assert_eq!((m.vcpus, m.memory_mib, m.threads_per_core, m.sockets, m.gpus), expected, "{name}");
        }
        for name in
            ["n2-custom-3-4096", "n2-custom-4-16", "n2-custom-4", "n2-custom-0-256", "g2-custom-6-24576"]
        {
            assert!(custom(name).unwrap().is_err(), "{name}");
        }
    }
}
