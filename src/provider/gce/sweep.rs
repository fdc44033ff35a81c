//! Removing our groups, placement policies and flex templates once nothing needs them.
//!
//! Deleting a group deletes its members, so one is deleted only when it has none and can get none.

use futures_util::future::join_all;
use serde::Deserialize;

use super::api::Call;
use super::errors::{ApiError, Kind};
use super::groups::{Group, OurGroup};
use super::{Client, names};
use crate::names::bare_name;
use crate::provider::Failure;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Described {
    name: String,
    description: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Gone,
    /// It has members, or is to be kept.
    Stays,
    /// It should go, but cannot yet.
    Lingers,
}

/// Whether anything lingers, and the first error. One bad resource does not stop the others.
#[derive(Default)]
struct Tally {
    lingers: bool,
    error: Option<ApiError>,
}

impl Tally {
    fn note(&mut self, result: Result<Fate, ApiError>) -> Fate {
        let fate = result.unwrap_or_else(|error| {
            self.error.get_or_insert(error);
            Fate::Lingers
        });
        self.lingers |= fate == Fate::Lingers;
        fate
    }
}

impl Client {
    /// Removes what has a serial below `before` and not in `keep`, and then unused flex templates.
    /// True if nothing that should go is left. A group with members should not go, so sweep again
    /// when its last VM has.
    pub async fn sweep(&self, before: u64, keep: &[u64]) -> Result<bool, Failure> {
        let is_due = |serial: u64| serial < before && !keep.contains(&serial);
        let (groups, unreachable) = self.list_groups().await?;
        let mut tally = Tally { lingers: !unreachable.is_empty(), error: None };
        let sweeps: Vec<_> =
            groups.iter().map(|group| self.sweep_group(group, is_due(group.serial))).collect();
        let mut remaining = Vec::new();
        for (group, result) in groups.iter().zip(join_all(sweeps).await) {
            if tally.note(result) != Fate::Gone {
                remaining.push(&group.group);
            }
        }
        let policies = self.sweep_policies(&is_due, &remaining).await;
        tally.note(policies);
        tally.note(self.sweep_templates(&remaining).await);
        tally.error.map_or(Ok(!tally.lingers), |error| Err(error.into()))
    }

    async fn sweep_group(&self, ours: &OurGroup, due: bool) -> Result<Fate, ApiError> {
        if !due {
            return Ok(Fate::Stays);
        }
        let mut requests = self.list_requests(ours).await?;
        if requests.iter().any(|request| request.is_open()) {
            for request in requests.iter().filter(|request| request.is_open()) {
                self.cancel_request(&format!("{}/resizeRequests/{}", ours.path, request.name)).await?;
            }
            requests = self.list_requests(ours).await?;
        }
        if requests.iter().any(|request| request.is_open()) {
            return Ok(Fate::Lingers);
        }
        // Read only now that no grant can add to it.
        let call = Call::get(ours.path.clone()).with("fields", "targetSize,currentActions");
        match self.fetch::<Group>(&call).await? {
            None => Ok(Fate::Gone),
            Some(group) if group.target_size > 0 => Ok(Fate::Stays),
            Some(group) if group.current_actions.values().any(|count| *count > 0) => Ok(Fate::Lingers),
            Some(_) => self.remove(vec![ours.path.clone()]).await,
        }
    }

    /// All that a sweep could remove, as paths within the project.
    pub async fn resources(&self) -> Result<Vec<String>, Failure> {
        let groups = self.list_groups().await?.0.into_iter().map(|group| group.path);
        let policies = self.our_policies().await?.0.into_iter().map(|(path, _)| path);
        let project = self.project_path("");
        let all = groups.chain(policies).chain(self.our_templates().await?);
        Ok(all.map(|path| path.trim_start_matches(&project).to_owned()).collect())
    }

    /// Each one's path and serial, and whether every region answered.
    async fn our_policies(&self) -> Result<(Vec<(String, u64)>, bool), ApiError> {
        let filter = names::filter(&self.policy.cluster, names::PLACEMENT);
        let places = self.policy.pools.iter().any(|pool| pool.placement.is_some());
        let found =
            match self.list_everywhere::<Described>("resourcePolicies", filter, "name,description").await {
                Err(error) if error.kind == Kind::Denied && !places => return Ok((Vec::new(), true)),
                result => result?,
            };
        let ours = found.resources.iter().filter_map(|(scope, Described { name, description })| {
            let (_, serial) = names::owner(&self.policy, names::PLACEMENT, name, description)?;
            Some((self.project_path(format_args!("{scope}/resourcePolicies/{name}")), serial))
        });
        Ok((ours.collect(), found.unreachable.is_empty()))
    }

    async fn our_templates(&self) -> Result<Vec<String>, ApiError> {
        let filter = names::filter(&self.policy.cluster, names::TEMPLATE);
        let call = Call::list(self.project_path("global/instanceTemplates")).with("filter", filter);
        let mut templates = match self.list_all::<Described>(call, "name,description").await {
            Err(error) if error.kind == Kind::Denied && !self.uses_flex_start() => Vec::new(),
            result => result?,
        };
        templates
            .retain(|one| names::owner(&self.policy, names::TEMPLATE, &one.name, &one.description).is_some());
        Ok(templates.iter().map(|template| self.template_path(&template.name)).collect())
    }

    async fn sweep_policies(
        &self,
        is_due: &(impl Fn(u64) -> bool + Sync),
        groups: &[&Group],
    ) -> Result<Fate, ApiError> {
        let (mut policies, complete) = self.our_policies().await?;
        let used = |path: &str| {
            groups.iter().any(|group| bare_name(&group.resource_policies.workload_policy) == bare_name(path))
        };
        policies.retain(|(path, serial)| is_due(*serial) && !used(path));
        // Google refuses to delete one that holds a VM.
        let fate = self.remove(policies.into_iter().map(|(path, _)| path).collect()).await?;
        Ok(if complete { fate } else { Fate::Lingers })
    }

    async fn sweep_templates(&self, groups: &[&Group]) -> Result<Fate, ApiError> {
        let mut paths = self.our_templates().await?;
        paths
            .retain(|path| groups.iter().all(|group| bare_name(&group.instance_template) != bare_name(path)));
        if paths.is_empty() {
            return Ok(Fate::Gone);
        }
        // Google itself protects the template of a group made since ours were listed.
        match self.shared.flex_templates.try_write() {
            Ok(_no_create) => self.remove(paths).await,
            Err(_) => Ok(Fate::Lingers),
        }
    }

    async fn remove(&self, paths: Vec<String>) -> Result<Fate, ApiError> {
        let deletes: Vec<_> = paths.into_iter().map(|path| self.perform(Call::delete(path))).collect();
        let mut fate = Fate::Gone;
        for error in join_all(deletes).await.into_iter().filter_map(Result::err) {
            match error.kind {
                Kind::NotFound if !error.doubtful => {}
                Kind::NotFound | Kind::Busy => fate = Fate::Lingers,
                _ => return Err(error),
            }
        }
        Ok(fate)
    }
}
