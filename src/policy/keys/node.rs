//! The keys for what the agent does on a pool's nodes.

use super::{DAY, HOUR, SECOND, days};
use crate::policy::agent::{DEFAULT_PARALLELISM, GOOGLE_STORAGE, MAX_PARALLELISM, SIGNALS};
use crate::policy::key::declare;
use crate::policy::kinds::*;
use crate::policy::stage::{NAME_RULE, is_name};
use crate::time::Span;

const NAME: Text = Text(is_name, NAME_RULE);
const CHECK_TIMEOUT: Duration = Duration(SECOND, Span::from_mins(30));

declare! {
    /// An entry of `stage`.
    Dataset {
        /// The dataset's name, which is its directory under `$EBBTIDE_DATA`.
        name: Text = NAME, required "\"meshes\"";
        /// Where the data comes from: `gs://BUCKET/PREFIX/`, or an absolute directory.
        source: AnyText = AnyText, required "\"gs://lab-data/meshes/\"";
        /// How often a running node looks for changes. By default it looks only on command.
        refresh: Duration = Duration(SECOND, days(365));
    }

    Agent {
        /// Where Local SSD is mounted.
        data_dir: AbsolutePath = AbsolutePath, default "/mnt/localssd";
        /// Whether the agent sets up Local SSD. If not, it leaves the disks alone and uses `data_dir` as it is.
        local_ssd: Flag = Flag, default true;
        /// The number of transfers at one time.
        parallelism: Count = Count(1, MAX_PARALLELISM), default DEFAULT_PARALLELISM;
        /// The time over which nodes begin to fetch, at most half of `stage_timeout`. By default it is 50ms for
        /// each node past 32, up to 1m.
        stagger: Duration = Duration(Span::ZERO, Span::from_hours(8));
        /// The time allowed for disks, stagger and all datasets at boot, and for each refresh.
        stage_timeout: Duration = Duration(SECOND, Span::from_hours(16)), default HOUR;
        /// The scratch space offered to jobs, like "500G" or "2T". In a pool without datasets, true offers all
        /// bundled Local SSD.
        tmpdisk: Either<Flag, AnyText> = Either(Flag, AnyText);
        /// The signal that jobs get when their VM is preempted.
        preempt_signal: Signal = Signal(&SIGNALS);
        /// The scheme and host of Cloud Storage.
        storage_endpoint: Endpoint = Endpoint(GOOGLE_STORAGE), default GOOGLE_STORAGE;
    }

    Health {
        /// Whether the GPUs are checked. By default they are if every machine of the pool has some.
        gpus: Flag = Flag;
        /// Whether the RDMA ports are checked. By default this follows the pool's `rdma`.
        rdma: Flag = Flag;
        /// Whether Local SSD is checked. By default it is if the machines bundle it and the agent sets it up.
        local_ssd: Flag = Flag;
        /// The paths that must be mount points whose servers answer.
        mounts: List<AbsolutePath> = List(32, AbsolutePath);
        /// The site's own checks.
        commands: List<Section<SiteCheck>> = List(16, section());
        /// How long each check may take.
        timeout: Duration = CHECK_TIMEOUT, default Span::from_secs(30);
        /// The time between the checks of an idle node.
        interval: Duration = Duration(SECOND, DAY), default Span::from_mins(5);
        /// For how long a bad reading at boot is tried again.
        settle: Duration = Duration(Span::ZERO, HOUR), default Span::from_mins(5);
    }

    /// An entry of `health.commands`.
    SiteCheck {
        /// The check's name.
        name: Text = NAME, required "\"nhc\"";
        /// A program by its absolute path, and its arguments. The check fails unless it exits with 0.
        run: Command = Command, required "[\"/usr/sbin/nhc\"]";
        /// How long the program may take. By default it gets `health.timeout`.
        timeout: Duration = CHECK_TIMEOUT;
    }
}
