//! What a pool's `node_conf` makes of its node: the CPU layout, the generic resources, and what is left for jobs.

use std::collections::BTreeSet;

use super::slurm_line::SlurmLine;
use super::table::Value;
use super::{Conf, Pool};
use crate::machines::Machine;

const LAYOUT_KEYS: [&str; 7] =
    ["CPUs", "Procs", "Boards", "Sockets", "SocketsPerBoard", "CoresPerSocket", "ThreadsPerCore"];
/// Slurm keeps these counts in 16 bits, whose two highest values mean something else.
const MAX_COUNT: u64 = 65_533;
const CPU_BINDINGS: [&str; 6] = ["none", "socket", "ldom", "core", "thread", "off"];

/// A cause and its cure.
type Refusal = (String, String);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CpuLayout {
    pub cpus: u32,
    pub boards: u32,
    /// On all boards together.
    pub sockets: u32,
    pub cores_per_socket: u32,
    pub threads_per_core: u32,
}

/// One entry of a node's `Gres`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Gres {
    /// The entry as it is written.
    pub text: String,
    pub name: String,
    /// What Slurm calls its type.
    pub model: Option<String>,
    /// The count as it is written, with any unit.
    pub amount: String,
    pub count: u64,
}

impl CpuLayout {
    fn cores(&self) -> u64 {
        u64::from(self.sockets) * u64::from(self.cores_per_socket)
    }

    fn threads(&self) -> u64 {
        self.cores() * u64::from(self.threads_per_core)
    }
}

impl Gres {
    /// The well-formed entries of a node line's `Gres`.
    pub fn parse_list(list: &str) -> Vec<Gres> {
        list.split(',').filter_map(Gres::parse).collect()
    }

    /// Reads `NAME[:TYPE][:no_consume][:COUNT[K|M|G|T|P]]`.
    fn parse(text: &str) -> Option<Gres> {
        let mut parts: Vec<&str> = text.split(':').filter(|part| *part != "no_consume").collect();
        let counted = parts.len() > 1;
        let amount =
            parts.pop_if(|last| counted && last.starts_with(|c: char| c.is_ascii_digit())).unwrap_or("1");
        let (digits, unit) =
            amount.split_at(amount.find(|c: char| !c.is_ascii_digit()).unwrap_or(amount.len()));
        let power =
            ["", "K", "M", "G", "T", "P"].iter().position(|known| known.eq_ignore_ascii_case(unit))?;
        let count = digits.parse::<u64>().ok()?.checked_mul(1 << (10 * power))?;
        let is_word = |word: &&str| {
            !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "_-.+".contains(c))
        };
        ((1..=2).contains(&parts.len()) && parts.iter().all(is_word)).then(|| Gres {
            text: text.to_owned(),
            name: parts[0].to_owned(),
            model: parts.get(1).map(|&model| model.to_owned()),
            amount: amount.to_owned(),
            count,
        })
    }
}

/// A number as Slurm reads it, where `k` stands for 1024. Slurm takes a leading zero for octal, so we take none.
pub(crate) fn number(text: &str) -> Option<u64> {
    let (digits, factor) = text.strip_suffix(['k', 'K']).map_or((text, 1), |digits| (digits, 1024));
    let is_decimal = digits == "0" || !digits.starts_with(['0', '+']);
    digits.parse::<u64>().ok().filter(|_| is_decimal)?.checked_mul(factor)
}

/// The ids in a list like `0-1,30`.
fn cpu_ids(list: &str) -> Option<BTreeSet<u16>> {
    let mut ids = BTreeSet::new();
    for range in list.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last): (u16, u16) = (first.parse().ok()?, last.parse().ok()?);
        ids.extend((first <= last).then_some(first..=last)?);
    }
    Some(ids)
}

impl Pool {
    pub(super) fn stated(&self, key: &str) -> Option<u64> {
        self.node_conf.get(key).and_then(number)
    }

    /// The layout that completes what `node_conf` states. `None` if Slurm would reset any such line.
    pub(crate) fn cpu_layout(&self) -> Option<CpuLayout> {
        let real = self.shape_on(&self.machine);
        let stated = |key| self.stated(key).and_then(|count| u16::try_from(count).ok()).map(u32::from);
        let boards = stated("Boards").unwrap_or(1);
        let (cpus, cores) = (stated("CPUs").or(stated("Procs")), stated("CoresPerSocket"));
        let sockets = stated("SocketsPerBoard").map(|each| each * boards).or(stated("Sockets"));
        let complete = |threads_per_core: u32, cpus_per_core: u32| {
            let counted = || sockets?.checked_mul(cores?)?.checked_mul(cpus_per_core);
            let cpus = cpus.or_else(counted).unwrap_or(real.cpus);
            let all_cores = cpus.checked_div(cpus_per_core)?;
            let own = Some(self.machine.sockets).filter(|&sockets| {
                cpus == real.cpus && all_cores.is_multiple_of(sockets) && sockets.is_multiple_of(boards)
            });
            let sockets =
                sockets.or(cores.and_then(|cores| all_cores.checked_div(cores))).or(own).unwrap_or(boards);
            let cores_per_socket = cores.or(all_cores.checked_div(sockets))?;
            let layout = CpuLayout { cpus, boards, sockets, cores_per_socket, threads_per_core };
            let adds_up = layout.cores() * u64::from(cpus_per_core) == u64::from(cpus)
                || cpus == sockets && cores.is_some();
            (adds_up && layout.threads() > 0 && sockets.is_multiple_of(boards)).then_some(layout)
        };
        let threads =
            stated("ThreadsPerCore").map_or(vec![real.threads_per_core, 1], |threads| vec![threads]);
        // Slurm also lets `CPUs` count whole cores.
        let by_thread = threads.iter().map(|&threads| complete(threads, threads));
        let by_core = cpus.and_then(|_| complete(threads[0], 1));
        let layouts: Vec<CpuLayout> = by_thread.chain([by_core]).flatten().collect();
        layouts.iter().find(|layout| layout.threads() <= u64::from(real.cpus)).or(layouts.first()).copied()
    }

    /// Those in `node_conf`, then the machine's GPUs or TPU chips and the `tmpdisk`, unless it names them.
    pub(crate) fn gres(&self) -> Vec<Gres> {
        self.gres_with(self.gpu_type().as_deref())
    }

    /// The model of the pool's GPUs, as Slurm is told of it. It must be true of a VM from any rung.
    fn gpu_type(&self) -> Option<String> {
        let of = |machine: &Machine| machine.gpu_model.map(|model| model.gres_type());
        let own = of(&self.machine);
        own.clone().filter(|_| self.rungs.iter().all(|rung| of(&rung.machine) == own))
    }

    /// As [`Pool::gres`], with this type or none for the machine's GPUs.
    pub(crate) fn gres_with(&self, gpu_type: Option<&str>) -> Vec<Gres> {
        let Machine { gpus, tpu_chips, .. } = self.machine;
        let mut all = Gres::parse_list(self.node_conf.get("Gres").unwrap_or_default());
        let model = gpu_type.map(|model| format!("{model}:")).unwrap_or_default();
        let gpus = (gpus > 0).then(|| format!("gpu:{model}{gpus}"));
        let tpus = (tpu_chips > 0).then(|| format!("tpu:{tpu_chips}"));
        let tmpdisk = self.agent.tmpdisk_gib.map(|gib| format!("tmpdisk:{gib}G"));
        for own in [gpus, tpus, tmpdisk].iter().flatten().filter_map(|text| Gres::parse(text)) {
            if all.iter().all(|gres| gres.name != own.name) {
                all.push(own);
            }
        }
        all
    }

    pub(super) fn gpu_count(&self) -> u32 {
        let gpus = self.gres_with(None).into_iter().filter(|gres| gres.name == "gpu");
        gpus.fold(0, |sum, gres| sum.saturating_add(u32::try_from(gres.count).unwrap_or(u32::MAX)))
    }

    /// The node's memory less the `MemSpecLimit` of `node_conf`, or else of the `inherited` settings.
    pub(crate) fn memory_for_jobs_mib(&self, inherited: &Conf) -> u64 {
        let all = self.shape().memory_mib;
        let aside = self.node_conf.get("MemSpecLimit").or(inherited.get("MemSpecLimit")).and_then(number);
        // Slurm ignores a limit that would leave nothing.
        all - aside.filter(|aside| *aside < all).unwrap_or(0)
    }
}

/// Refuses a line that Slurm would reject or reset, or for which it would drain every VM.
pub(super) fn check(pool: &Pool, value: &Value<'_, SlurmLine>) {
    let malformed: Vec<Refusal> =
        pool.node_conf.0.iter().filter_map(|(key, text)| check_form(key, text)).collect();
    let refusals = match malformed.is_empty() {
        true => [check_cpus, check_memory, check_gres].iter().filter_map(|check| check(pool).err()).collect(),
        false => malformed,
    };
    refusals.into_iter().for_each(|(cause, cure)| value.new_error(cause, cure));
}

fn check_form(key: &str, text: &str) -> Option<Refusal> {
    let is = |names: &[&str]| names.iter().any(|name| name.eq_ignore_ascii_case(key));
    let says = |words: &[&str]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    let whole = |least: u64, most: u64| {
        let fits = number(text).is_some_and(|number| (least..=most).contains(&number));
        (!fits).then(|| format!("write a whole number from {least} to {most}, without a unit"))
    };
    let most = u64::from(u32::MAX);
    let cure = match () {
        _ if is(&LAYOUT_KEYS) => whole(1, MAX_COUNT),
        _ if is(&["CoreSpecCount", "RestrictedCoresPerGPU"]) => whole(0, MAX_COUNT),
        _ if is(&["RealMemory"]) => whole(1, most),
        _ if is(&["MemSpecLimit", "TmpDisk"]) => whole(0, most),
        _ if is(&["Weight"]) && !says(&["INFINITE", "UNLIMITED"]) => whole(0, most),
        _ if is(&["Port"]) && !text.contains([',', '-']) => whole(1, 65_535),
        _ if is(&["CpuBind"]) && !text.split(',').all(is_binding) => {
            Some(format!("use {}", CPU_BINDINGS.join(", ")))
        }
        _ if is(&["CpuSpecList"]) && cpu_ids(text).is_none() => Some("list CPU ids, like 0-1,30".into()),
        _ if is(&["Gres"]) && !text.split(',').all(|entry| Gres::parse(entry).is_some()) => {
            Some("write each entry as NAME:COUNT or NAME:TYPE:COUNT, like gpu:l4:2".into())
        }
        _ => None,
    };
    Some((format!("sets {key}={text}, which Slurm would not accept"), cure?))
}

/// Slurm also takes the plurals.
fn is_binding(word: &str) -> bool {
    CPU_BINDINGS.contains(&word.to_ascii_lowercase().trim_end_matches('s'))
}

fn require(holds: bool, cause: String, cure: impl Into<String>) -> Result<(), Refusal> {
    if holds { Ok(()) } else { Err((cause, cure.into())) }
}

fn check_cpus(pool: &Pool) -> Result<(), Refusal> {
    let real = pool.shape_on(&pool.machine).cpus;
    let (cpus, procs) = (pool.stated("CPUs"), pool.stated("Procs"));
    let alone = |one: &str, other: &str| {
        let is_set = |key| pool.node_conf.get(key).is_some_and(|value| value != "0" || key == "CpuSpecList");
        require(!is_set(one) || !is_set(other), format!("sets both {one} and {other}"), "keep one of them")
    };
    alone("Sockets", "SocketsPerBoard")?;
    alone("CoreSpecCount", "CpuSpecList")?;
    if cpus != procs {
        alone("CPUs", "Procs")?;
    }
    let within = |said: u64, cure: String| {
        require(said <= u64::from(real), format!("gives Slurm {said} CPUs, but the VM has {real}"), cure)
    };
    within(cpus.or(procs).unwrap_or(0), format!("remove CPUs, or lower it to {real}"))?;
    let Some(layout) = pool.cpu_layout() else {
        let said = LAYOUT_KEYS.iter().filter_map(|key| Some(format!("{key}={}", pool.node_conf.get(key)?)));
        return Err((
            format!("sets {}, which fits no layout of the VM's {real} CPUs", said.collect::<Vec<_>>().join(" ")),
            "make CPUs the product of Sockets, CoresPerSocket and ThreadsPerCore, and Sockets a multiple of Boards".into(),
        ));
    };
    within(layout.threads(), "lower the sockets, CoresPerSocket or ThreadsPerCore".into())?;
    let (aside, cores) = (pool.stated("CoreSpecCount").unwrap_or(0), layout.cores());
    require(aside < cores, format!("sets {aside} of {cores} cores aside"), "lower CoreSpecCount")?;
    let ids = pool.node_conf.get("CpuSpecList").and_then(cpu_ids).unwrap_or_default();
    let last = layout.cpus - 1;
    let cause = format!("has a CpuSpecList beyond the node's last CPU, {last}");
    require(ids.iter().all(|&id| u32::from(id) <= last), cause, format!("use ids from 0 to {last}"))?;
    require(ids.len() as u32 <= last, "sets every CPU aside".into(), "shorten CpuSpecList")
}

fn check_memory(pool: &Pool) -> Result<(), Refusal> {
    let (said, real) = (pool.shape().memory_mib, pool.machine.memory_mib);
    let cure = format!("remove RealMemory, or lower it to {}", pool.shape_on(&pool.machine).memory_mib);
    require(said <= real, format!("gives Slurm {said} MiB, but the VM has {real}"), cure)?;
    let aside = pool.stated("MemSpecLimit").unwrap_or(0);
    require(aside < said, format!("sets {aside} of {said} MiB aside"), "lower MemSpecLimit")
}

fn check_gres(pool: &Pool) -> Result<(), Refusal> {
    let (all, said, real) = (pool.gres(), pool.gpu_count(), pool.machine.gpus);
    let cure = format!("lower the gpu counts in Gres to {real} in all");
    require(said <= real, format!("gives Slurm {said} GPUs, but the VM has {real}"), cure)?;
    for gres in &all {
        let name = &gres.name;
        let mixed =
            all.iter().any(|other| other.name == *name && other.model.is_some() != gres.model.is_some());
        require(
            !mixed,
            format!("has {name} in Gres both with a type and without"),
            "give each a type, or none",
        )?;
        let cause = format!("has {name} in Gres, but no GPU to share");
        require(said > 0 || !["mps", "shard"].contains(&name.as_str()), cause, format!("remove {name}"))?;
    }
    Ok(())
}
