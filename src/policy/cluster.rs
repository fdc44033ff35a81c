//! The top level of the policy, and its `[cloud]` and `[slurm]` tables.

use super::locate::{DEFAULT_STATE_DIR, Redirect};
use super::table::Table;
use super::{CloudSettings, MAX_RESUME_TIMEOUT, Policy, Pool, Rates, SlurmSettings, partitions, pools};
use crate::time::Span;

const VERSION: u32 = 1;
const GOOGLE: &str = "https://compute.googleapis.com";
const HOUR: Span = Span::from_hours(1);

/// A name that can be part of a Compute Engine resource's name.
pub(super) fn is_resource_name(name: &str, most: usize) -> bool {
    name.len() <= most
        && name.starts_with(|c: char| c.is_ascii_lowercase())
        && !name.ends_with('-')
        && name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-')
}

/// A project's id or number, with or without a domain in front.
pub(super) fn is_project(name: &str) -> bool {
    (1..=100).contains(&name.len())
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.ends_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.:".contains(c))
}

pub(super) fn read(mut root: Table<'_>, redirect: Option<&Redirect>, digest: String) -> Policy {
    if let Some(value) = root.require("version", "1")
        && let Some(version) = value.count(0..=u32::MAX).filter(|version| *version != VERSION)
    {
        value.error(format!("is {version}, but this release reads version {VERSION}"), "write version = 1");
    }
    let rule = "use up to 20 lower-case letters, digits and hyphens, starting with a letter";
    let cluster =
        root.require("cluster", "\"hpc\"").and_then(|v| v.name(|name| is_resource_name(name, 20), rule));
    let state_dir = root.path("state_dir").unwrap_or_else(|| DEFAULT_STATE_DIR.into());
    let cloud = read_cloud(root.section("cloud"), redirect);
    let pool_tables = root.section("pool");
    let zone = root.get("timezone").and_then(|value| super::spares::read_timezone(&value));
    let timezone = zone.unwrap_or(jiff::tz::TimeZone::UTC);
    let pools = pools::read(&pool_tables, &cloud.project, &timezone);
    let partition_tables = root.section("partition");
    let partitions = partitions::read(&partition_tables, &pool_tables, &pools);
    let mut slurm_table = root.section("slurm");
    let site = super::site::read(&mut slurm_table, &partition_tables);
    let slurm = read_slurm(slurm_table, &pools, redirect);
    let (budget, history) = (super::budget::read(&mut root, &pools), super::history::read(&mut root));
    let (serving, notify) = (super::serving::read(&mut root, site), super::notify::read(&mut root));
    root.finish();
    let state_dir = redirect.map_or(state_dir, |redirect| redirect.state_dir.clone());
    Policy {
        cluster: cluster.unwrap_or_default(),
        state_dir,
        cloud,
        slurm,
        pools,
        partitions,
        timezone,
        budget,
        history,
        serving,
        notify,
        digest,
    }
}

fn read_poll_interval(table: &mut Table<'_>, redirect: Option<&Redirect>) -> Span {
    let default = Span::from_secs(if redirect.is_some() { 1 } else { 10 });
    table.span("poll_interval", Span::from_millis(100), Span::from_mins(10)).unwrap_or(default)
}

fn read_cloud(mut table: Table<'_>, redirect: Option<&Redirect>) -> CloudSettings {
    let project = table.require("project", "\"my-project\", under [cloud]").and_then(|value| {
        value.name(is_project, "give the project's id, as `gcloud projects list` shows it")
    });
    let is_endpoint = |text: &str| {
        let host = text.strip_prefix("https://").or(text.strip_prefix("http://")).unwrap_or_default();
        let host = host.trim_end_matches('/');
        !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-.:[]".contains(c))
    };
    let endpoint = table
        .get("endpoint")
        .and_then(|value| value.name(is_endpoint, &format!("give a scheme and host only, like \"{GOOGLE}\"")))
        .map_or(GOOGLE.to_owned(), |endpoint| endpoint.trim_end_matches('/').to_owned());
    // Three failures take just over ten minutes, while a short stockout costs little waiting.
    let default_pauses = [20, 120, 480, 900].map(Span::from_secs).to_vec();
    let retry_after = table.get("retry_after").map(|value| {
        value.list(16).iter().filter_map(|item| item.span(Span::from_secs(1), HOUR * 24)).collect()
    });
    let mut rates = table.section("calls_per_minute");
    let mut rate = |key, default| rates.count(key, 0..=10_000_000).unwrap_or(default);
    let settings = CloudSettings {
        project: project.unwrap_or_default(),
        endpoint: redirect.map_or(endpoint, |redirect| redirect.endpoint.clone()),
        poll_interval: read_poll_interval(&mut table, redirect),
        orphan_grace: table.span("orphan_grace", Span::ZERO, HOUR * 24 * 7).unwrap_or(Span::from_mins(5)),
        retry_after: retry_after.unwrap_or(default_pauses),
        rates: Rates {
            writes: rate("writes", 1500),
            reads: rate("reads", 1500),
            lists: rate("lists", 1500),
            operation_reads: rate("operation_reads", 1500),
            heavy_reads: rate("heavy_reads", 750),
        },
    };
    rates.finish();
    table.finish();
    settings
}

fn read_slurm(mut table: Table<'_>, pools: &[Pool], redirect: Option<&Redirect>) -> SlurmSettings {
    // Long enough for the whole ladder and a boot, so that Slurm's timer is only a safety net.
    let ladder = |pool: &Pool| pool.rungs.iter().fold(pool.boot_allowance(), |sum, rung| sum + rung.wait);
    let enough = pools.iter().map(ladder).max().unwrap_or_default() + Span::from_mins(15);
    let resume_timeout = table.get("resume_timeout").and_then(|value| {
        let timeout = value.span(Span::from_secs(5), MAX_RESUME_TIMEOUT)?;
        if let Some(pool) = pools.iter().find(|pool| pool.boot_allowance() >= timeout) {
            let (name, boot) = (&pool.name, pool.boot_allowance());
            value.error(
                format!("makes Slurm give up after {timeout}, but pool `{name}` may take {boot} to boot"),
                format!("raise it above {boot}, or lower `pool.{name}.boot_timeout`"),
            );
        }
        Some(timeout)
    });
    let default_rest = Span::from_secs(if redirect.is_some() { 2 } else { 30 });
    let mut settings = SlurmSettings {
        conf: table.path("conf"),
        bin_dir: table.path("bin_dir"),
        hook_dir: table.path("hook_dir"),
        poll_interval: read_poll_interval(&mut table, redirect),
        resume_timeout: resume_timeout.unwrap_or(enough.min(MAX_RESUME_TIMEOUT)),
        suspend_timeout: table.span("suspend_timeout", Span::from_secs(1), HOUR).unwrap_or(default_rest),
        prompt_starts: table.flag("prompt_starts").unwrap_or(true),
        site_prolog: table.path("site_prolog"),
        job_script: table.path("job_script"),
    };
    if let Some(redirect) = redirect {
        settings.conf = Some(redirect.slurm_conf.clone());
        settings.hook_dir = Some(redirect.hook_dir.clone());
        settings.bin_dir = None;
        settings.job_script = Some(redirect.hook_dir.join("ebbtide-agent-job"));
    }
    table.finish();
    settings
}
