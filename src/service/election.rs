//! With a backup controller, only the service beside the slurmctld that is in charge may act.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::block_in_place;

use super::{Message, Sender};
use crate::policy::Policy;
use crate::slurm::conf::Site;
use crate::slurm::{Client, Controllers};
use crate::store::lease::Lease;
use crate::time::Time;

const LONGEST_ROUND: Duration = Duration::from_secs(5);
/// A lease that has stood still for so many rounds belongs to a service that has died.
const ROUNDS_TO_LAPSE: u32 = 5;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Leadership {
    Act(Term),
    /// With the reason, for people.
    StandBy(String),
}

/// One stretch of acting. Nothing but files is carried from one to the next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Term {
    /// Holds `memory.json`.
    pub shared_dir: PathBuf,
    /// This controller's name, if there are several.
    pub controller: Option<String>,
    /// Who acted before, and until when, if that was another controller.
    pub predecessor: Option<(String, Time)>,
}

pub(super) struct Election {
    policy: Arc<Policy>,
    client: Client,
    controllers: Controllers,
    /// The other service's lease, and since when it has looked so. No two machines' clocks are compared.
    watched: Option<(Lease, Instant)>,
    pub role: Leadership,
}

pub(super) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

impl Election {
    pub fn new(policy: Arc<Policy>) -> Election {
        let client = Client::new(&policy);
        let controllers = Controllers::of(&Site::read(&client.conf_path()));
        let role = Leadership::StandBy("it has only just started".into());
        let mut election = Election { policy, client, controllers, watched: None, role };
        election.role = election.unopposed().unwrap_or(election.role);
        election
    }

    fn round(&self) -> Duration {
        self.policy.slurm.poll_interval.to_std().min(LONGEST_ROUND)
    }

    /// Reports each change of duty. Shared storage may hang, and the sockets must not hang with it.
    pub async fn run(mut self, service: Sender) {
        loop {
            // A backup may be added while we run. A file that is being rewritten says nothing.
            let controllers = block_in_place(|| Controllers::of(&Site::read(&self.client.conf_path())));
            if controllers.count() > 0 {
                self.controllers = controllers;
            }
            let role = match self.unopposed() {
                Some(role) => role,
                None => self.contest().await,
            };
            if role != self.role {
                self.role = role.clone();
                let _ = service.send(Message::Leadership(role));
            }
            tokio::time::sleep(self.round()).await;
        }
    }

    fn unopposed(&self) -> Option<Leadership> {
        let shared_dir = self.policy.serving.shared_dir.as_ref().unwrap_or(&self.policy.state_dir).clone();
        (self.controllers.count() < 2 || self.policy.serving.shadow).then_some(Leadership::Act(Term {
            shared_dir,
            controller: None,
            predecessor: None,
        }))
    }

    async fn contest(&mut self) -> Leadership {
        let host = host_name();
        let Some(own) = self.controllers.position_of(&host) else {
            return Leadership::StandBy(format!(
                "no SlurmctldHost line names this host, {host}; run the service on each controller"
            ));
        };
        let beside_slurms = self.controllers.state_location.as_ref().map(|dir| dir.join("ebbtide"));
        let Some(shared_dir) = self.policy.serving.shared_dir.clone().or(beside_slurms) else {
            return Leadership::StandBy(
                "slurm.conf has no StateSaveLocation; set `shared_dir` in the policy".into(),
            );
        };
        let in_charge = self.controllers.in_charge(&self.client, own).await;
        let name = self.controllers.name(own).to_owned();
        let theirs = block_in_place(|| Lease::read(&shared_dir)).filter(|lease| lease.controller != name);
        let still_held = self.is_held(theirs.as_ref());
        let acting = theirs.is_none()
            && matches!(&self.role, Leadership::Act(term) if term.shared_dir == shared_dir && term.controller.is_some());
        match (in_charge, &theirs) {
            (Some(other), _) if other != own => {
                Leadership::StandBy(format!("the controller in charge is {}", self.controllers.name(other)))
            }
            // slurmctld may only be restarting, and nothing is done while it cannot be read.
            (None, _) if acting => self.role.clone(),
            (None, _) => Leadership::StandBy("no slurmctld is in charge".into()),
            (Some(_), Some(lease)) if still_held => Leadership::StandBy(format!(
                "it takes over once the service on {} has stopped",
                lease.controller
            )),
            (Some(_), _) => {
                match block_in_place(|| {
                    fs::create_dir_all(&shared_dir).and_then(|()| Lease::renew(&shared_dir, &name))
                }) {
                    // A full disk must not stop the cluster.
                    _ if acting => self.role.clone(),
                    Ok(()) => Leadership::Act(Term {
                        shared_dir,
                        controller: Some(name),
                        predecessor: theirs.map(|lease| (lease.controller, lease.renewed_at)),
                    }),
                    Err(error) => Leadership::StandBy(format!(
                        "it cannot write to {} ({error}); give that to Slurm's user and add it to the unit's \
                     ReadWritePaths, or set `shared_dir` in the policy",
                        shared_dir.display()
                    )),
                }
            }
        }
    }

    fn is_held(&mut self, lease: Option<&Lease>) -> bool {
        if self.watched.as_ref().map(|(watched, _)| watched) != lease {
            self.watched = lease.map(|lease| (lease.clone(), Instant::now()));
        }
        let lapse = self.round() * ROUNDS_TO_LAPSE;
        self.watched.as_ref().is_some_and(|(lease, since)| !lease.released && since.elapsed() < lapse)
    }
}
