//! Man pages and shell completions, from the definition of the command line. `scripts/package` asks for them.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, CommandFactory};
use clap_complete::Shell;

use crate::cli::Arguments;

const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "ebbtide"),
    (Shell::Zsh, "zsh/vendor-completions", "_ebbtide"),
    (Shell::Fish, "fish/vendor_completions.d", "ebbtide.fish"),
];

#[derive(Args)]
pub struct Manual {
    /// A directory laid out like /usr/share
    share: PathBuf,
}

impl Manual {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let made = |name: &str| fs::create_dir_all(self.share.join(name)).map(|()| self.share.join(name));
        clap_mangen::generate_to(Arguments::command(), made("man/man1")?)?;
        for (shell, directory, name) in COMPLETIONS {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "ebbtide", &mut script);
            fs::write(made(directory)?.join(name), script)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
