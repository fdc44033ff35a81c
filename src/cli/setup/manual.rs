//! Man pages and shell completions, from the definition of the command line. `scripts/package` asks for them.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, CommandFactory};
use clap_complete::Shell;

use crate::cli::Arguments;
use crate::cli::node::program::AgentArguments;

/// With the directory, and the name of a program's file there.
const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "{}"),
    (Shell::Zsh, "zsh/vendor-completions", "_{}"),
    (Shell::Fish, "fish/vendor_completions.d", "{}.fish"),
];

#[derive(Args)]
pub struct Manual {
    /// A directory laid out like /usr/share
    share: PathBuf,
}

impl Manual {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let made = |name: &str| fs::create_dir_all(self.share.join(name)).map(|()| self.share.join(name));
        // The agent comes second, so that its pages replace those of `ebbtide agent`, which have the same names.
        for command in [Arguments::command(), AgentArguments::command()] {
            let program = command.get_name();
            clap_mangen::generate_to(command.clone(), made("man/man1")?)?;
            for (shell, directory, name) in COMPLETIONS {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut command.clone(), program, &mut script);
                fs::write(made(directory)?.join(name.replace("{}", program)), script)?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
