//! What an ordinary user cannot do, on the controller or on a node, and what never reaches a log.

use std::os::unix::net::UnixStream;

use serde_json::json;

use crate::harness::*;
use crate::notify::{SECRET, Webhook, destination, notify};

const NOT_TRUSTED: &str = "only root and Slurm's user";

fn mutations() -> usize {
    calls("POST", "/compute/").len() + calls("DELETE", "/compute/").len()
}

#[test]
fn an_ordinary_user_can_change_nothing_on_the_controller_or_on_a_node() {
    sandbox(policy("", "node_count_static = 1"), "", || {
        let Some(nobody) = as_nobody() else { return };
        run("cp $(dirname $(which ebbtide))/ebbtide-{suspend,resume-fail} pub/");
        until_node("t-a-0", "idle");
        let before = mutations();
        let on_controller = [
            ("ebbtide-resume t-a-1", NOT_TRUSTED),
            ("ebbtide-suspend t-a-0", NOT_TRUSTED),
            ("ebbtide-resume-fail t-a-0", NOT_TRUSTED),
            ("ebbtide reload", NOT_TRUSTED),
            ("ebbtide breaker reset a", NOT_TRUSTED),
            ("ebbtide hold t-a-0 --for 1h", NOT_TRUSTED),
            ("ebbtide release t-a-0", NOT_TRUSTED),
            ("ebbtide pause", NOT_TRUSTED),
            ("ebbtide unpause", NOT_TRUSTED),
            ("ebbtide rollout a --yes", NOT_TRUSTED),
            ("ebbtide maintenance start", NOT_TRUSTED),
            ("ebbtide maintenance schedule t-a-0 --at 1h --for 1h", NOT_TRUSTED),
            ("ebbtide maintenance cancel 1", NOT_TRUSTED),
            ("ebbtide serve", "state directory"),
            ("ebbtide teardown --yes --force", ""),
            ("scontrol update nodename=t-a-1 state=power_up", "Invalid user id"),
        ];
        for (command, words) in on_controller {
            let said = refused(&format!("{nobody} {command}")).0;
            assert!(said.contains(words), "{command}: {said}");
        }
        let on_node = [
            ("scontrol update nodename=t-a-0 state=drain reason=ebbtide-health:", "Invalid user id"),
            ("ebbtide agent boot", "Permission denied"),
            ("ebbtide agent prolog --job 9 --uid 65534", "Permission denied"),
        ];
        let in_job = |command: &str| {
            format!("srun -w t-a-0 bash -c 'set -a; . $EBBTIDE_SANDBOX/vm/agent.env; {nobody} {command}'")
        };
        for (command, words) in on_node {
            let said = refused(&in_job(command)).0;
            assert!(said.contains(words), "{command}: {said}");
        }
        // The node's report is theirs to forge, and nothing is done on the strength of it.
        let fault = json!({ "cause": "health", "message": "forged" });
        let forged = json!({ "version": 1, "uptime_s": 9, "marks": [], "datasets": [], "failure": fault, "unhealthy": fault });
        std::fs::write("pub/forged", forged.to_string()).unwrap();
        let attribute = "$GCE_METADATA_HOST/computeMetadata/v1/instance/guest-attributes/ebbtide/status";
        let forge = in_job(&format!("curl -sSf -T pub/forged -H Metadata-Flavor:Google {attribute}"));
        until("the VM's rate limit lets it through", || try_run(&forge).status.success());
        pass_polls(3);
        assert_eq!((mutations(), slurm_node("t-a-0", "StateComplete").as_str()), (before, "idle+cloud"));
        let state = "$EBBTIDE_SANDBOX/state $EBBTIDE_SANDBOX/vms/t-a-0/run";
        assert_eq!(run(&format!("find {state} ! -type s -perm /022")), "");

        // One user's idle connections shut out that user alone.
        let _held: Vec<_> =
            (0..128).map(|_| UnixStream::connect(dir().join("state/control.sock")).unwrap()).collect();
        assert!(refused("ebbtide status").0.contains("128 requests open"));
        run(&format!("{nobody} ebbtide status"));
    });
}

#[test]
fn no_token_or_webhook_secret_reaches_a_log_a_file_or_an_answer() {
    let pool = "breaker = { failures = 1 }\nboot_timeout = '3s'\nagent.stage_timeout = '3s'\n\
                stage = [{ name = 'meshes', source = 'gs://lab/meshes/' }]";
    sandbox(policy("", pool), "", || {
        let hook = Webhook::start("hook.url", 500);
        notify(&destination("hook.url", ""));
        post(json!({ "kind": "bucket", "name": "lab", "access": "denied" }));
        post(json!({ "kind": "expire-tokens" }));
        post(json!({ "kind": "fail", "status": 401, "path": "aggregated", "count": 4 }));
        post(json!({ "kind": "drop-reply", "path": "bulkInsert" }));
        let id = sbatch("", "true");
        until("the webhook has failed", || hook.answered(500).len() > 1);
        let token = "curl -sSf -H Metadata-Flavor:Google \
                     $EBBTIDE_EMULATOR/computeMetadata/v1/instance/service-accounts/default/token";
        assert!(run(token).contains("emulator-token-"));

        let commands = ["status", "events", &format!("why {id}"), "stage status", "check", "notify"];
        commands
            .iter()
            .for_each(|command| drop(run(&format!("ebbtide {command} --json >>answers 2>&1 || true"))));
        let places = "answers $EBBTIDE_SANDBOX/state $EBBTIDE_SANDBOX/*.log $EBBTIDE_SANDBOX/vms";
        let holding = |words: &str| run(&format!("grep -rlaF -D skip '{words}' {places} || [ $? = 1 ]"));
        assert!(
            holding("it answered 500").contains("service.log")
                && holding("invalid auth").contains("service.log")
        );
        assert_eq!((holding("emulator-token-"), holding(SECRET)), (String::new(), String::new()));
    });
}
