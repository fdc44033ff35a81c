//! Slurm's spellings of durations, counts, memory and resources. `None` means unreadable.

use super::collect::MAX_COUNT;
use super::columns::is_one_of;

/// Old releases print their per-CPU flag as part of the amount.
const PER_CPU_FLAG: f64 = (1u64 << 31) as f64;
/// The same flag in `sacct --json` of 21.08 and 22.05.
const WIDE_PER_CPU_FLAG: u64 = 1 << 63;

/// A plain decimal, with no sign or exponent.
fn decimal(text: &str) -> Option<f64> {
    text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.').then(|| text.parse().ok())?
}

/// A whole number, perhaps as a spreadsheet writes it: `12.0`, `1.2E+01` or `1,024`. Not
/// `1.000`, which is one in some countries and a thousand in others.
fn whole(text: &str) -> Option<f64> {
    if text.contains(['e', 'E']) {
        return text.parse().ok().filter(|&value: &f64| value >= 0.0 && value.fract() == 0.0);
    }
    let text = text.strip_suffix(".0").or_else(|| text.strip_suffix(".00")).unwrap_or(text);
    let mut groups = text.split([',', ' ', '\u{a0}', '\u{202f}']).enumerate();
    groups.try_fold(0.0, |sum, (index, group)| {
        let value = group.parse::<u64>().ok().filter(|_| index == 0 || group.len() == 3)?;
        Some(sum * 1000.0 + value as f64)
    })
}

/// `[D-]HH:MM:SS`, `MM:SS.mmm`, `D-HH[:MM]`, or a bare number of `unit_s`; in whole seconds.
pub fn seconds(text: &str, unit_s: i64) -> Option<i64> {
    let (days, clock) = text.split_once('-').map_or((None, text), |(days, clock)| (Some(days), clock));
    let units: &[f64] = match (days, clock.matches(':').count()) {
        (None, 0) => return Some((whole(text)? as i64).saturating_mul(unit_s)),
        (None, 1) => &[60.0, 1.0],
        (_, 0..=2) => &[3600.0, 60.0, 1.0],
        _ => return None,
    };
    let clock: Option<f64> =
        clock.split(':').zip(units).map(|(part, unit)| Some(decimal(part)? * unit)).sum();
    Some((days.map_or(Some(0.0), decimal)? * 86_400.0 + clock?) as i64)
}

pub fn is_unlimited(text: &str) -> bool {
    is_one_of(text, &["UNLIMITED", "INFINITE", "Partition_Limit", "Partition_", "Partition+", "INVALID"])
}

/// Splits off a suffix K, M, G, T or P, as a power of 1,024.
fn scaled(text: &str) -> Option<(f64, i32)> {
    let last = text.bytes().last()?.to_ascii_uppercase();
    let power = b"KMGTP".iter().position(|&suffix| suffix == last)?;
    Some((decimal(&text[..text.len() - 1])?, power as i32 + 1))
}

pub fn count(text: &str) -> Option<u32> {
    let value = scaled(text).map(|(value, power)| value * 1024f64.powi(power)).or_else(|| whole(text))?;
    (value <= f64::from(MAX_COUNT)).then_some(value.round() as u32)
}

fn mebibytes(text: &str) -> Option<f64> {
    scaled(text).map(|(value, power)| value * 1024f64.powi(power - 2)).or_else(|| whole(text))
}

/// ReqMem as MiB for the whole job. It ends in `c` per CPU, `n` per node, and otherwise is the total.
pub fn requested_memory(text: &str, nodes: u32, cpus: u32) -> Option<f64> {
    let (nodes, cpus) = (f64::from(nodes.max(1)), f64::from(cpus));
    if let Some(amount) = text.strip_suffix(['c', 'C']) {
        return Some(mebibytes(amount)? * cpus);
    }
    let Some(amount) = text.strip_suffix(['n', 'N']) else {
        return mebibytes(text.trim_end_matches('?'));
    };
    if let Ok(flagged @ WIDE_PER_CPU_FLAG..) = amount.trim_end_matches('M').parse::<u64>() {
        return Some((flagged - WIDE_PER_CPU_FLAG) as f64 * cpus);
    }
    let amount = mebibytes(amount)?;
    Some(if amount >= PER_CPU_FLAG { (amount - PER_CPU_FLAG) * cpus } else { amount * nodes })
}

/// A job's trackable resources, in all. Zero where the list is silent.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Resources {
    pub nodes: u32,
    pub cpus: u32,
    pub memory_mib: f64,
    pub gpus: u32,
}

/// `cpu=12,gres/gpu=2,mem=31000M,node=1`
pub fn resources(text: &str) -> Option<Resources> {
    let (mut found, mut typed_gpus) = (Resources::default(), 0u32);
    for entry in text.to_ascii_lowercase().split(',') {
        let (key, value) = entry.trim().split_once('=')?;
        match key {
            "node" => found.nodes = count(value)?,
            "cpu" => found.cpus = count(value)?,
            "mem" => found.memory_mib = mebibytes(value)?,
            "gres/gpu" => found.gpus = count(value)?,
            _ if key.starts_with("gres/gpu:") => typed_gpus = typed_gpus.saturating_add(count(value)?),
            _ => {}
        }
    }
    // Typed entries break the plain one down; they do not add to it.
    Some(Resources { gpus: found.gpus.max(typed_gpus), ..found })
}

/// The GPUs in a list such as `gpu:a100:2,scratch:1`, from releases before 20.11.
pub fn gres_gpus(text: &str) -> u32 {
    let gpus =
        text.split(',').filter(|entry| entry.split(':').next().is_some_and(|name| is_one_of(name, &["gpu"])));
    gpus.map(|entry| entry.rsplit(':').next().and_then(count).unwrap_or(1)).fold(0, u32::saturating_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_follow_slurm() {
        for (text, expected) in [
            ("10-13:27:06", 912_426),
            ("03:33:25", 12_805),
            ("01:15.057", 75),
            ("2-12", 216_000),
            ("90", 5400),
        ] {
            assert_eq!(seconds(text, 60), Some(expected), "{text}");
        }
        for text in ["-5", "1:2:3:4", "1e-9", "NaN", "1.5", "1-", "soon"] {
            assert_eq!(seconds(text, 1), None, "{text}");
        }
    }

    #[test]
    fn counts_take_suffixes_and_refuse_doubt() {
        for (text, expected) in
            [("1.50K", 1536), ("0.00K", 0), ("1,024", 1024), ("1.2E+01", 12), ("12.0", 12)]
        {
            assert_eq!(count(text), Some(expected), "{text}");
        }
        for text in ["1.000", "1,5", "-1", "4294967294", "K"] {
            assert_eq!(count(text), None, "{text}");
        }
    }

    #[test]
    fn memory_is_per_cpu_per_node_or_in_all() {
        for (text, expected) in [
            ("3000Mc", 24_000.0),
            ("2Gn", 4096.0),
            ("2252800K", 2200.0),
            ("2147486648Mn", 24_000.0),
            ("9223372036854778808Mn", 24_000.0),
            ("0?", 0.0),
        ] {
            assert_eq!(requested_memory(text, 2, 8), Some(expected), "{text}");
        }
    }

    #[test]
    fn typed_gpus_are_not_counted_twice() {
        let gpus = |text| resources(text).unwrap().gpus;
        assert_eq!(gpus("gres/gpu:a100=2,gres/gpu=2,gres/gpumem=80G"), 2);
        assert_eq!(gpus("gres/gpu:a100=2,gres/gpu:t4=1"), 3);
        assert_eq!(gres_gpus("gpu:a100:2,scratch:9"), 2);
    }
}
