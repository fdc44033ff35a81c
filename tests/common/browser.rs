//! Loads a page in real headless Chromium. Test programs include this file by `#[path]`.

use std::path::Path;
use std::process::Command;

/// The document after its scripts have run. `page` is a loopback URL or an absolute path.
///
/// Text comes back escaped, so `<script>` as text is `&lt;script&gt;`, and as an element `<script>`.
pub fn dom(page: impl AsRef<Path>) -> String {
    let page = page.as_ref().to_str().unwrap();
    let url = if page.starts_with('/') { format!("file://{page}") } else { page.to_owned() };
    let path = std::env::var_os("PATH").unwrap();
    let program = ["chromium", "chromium-browser", "google-chrome"]
        .iter()
        .find_map(|name| std::env::split_paths(&path).map(|dir| dir.join(name)).find(|file| file.exists()))
        .expect("no Chromium on the PATH; run scripts/setup --tests");
    let profile = tempfile::tempdir().unwrap();
    let mut command = Command::new("timeout");
    command.arg("180").arg(program).args([
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
        "--dump-dom",
        // Timers run too, without the wait.
        "--virtual-time-budget=6000",
    ]);
    command.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
    let output =
        command.arg(format!("--user-data-dir={}", profile.path().display())).arg(&url).output().unwrap();
    let dom = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(
        output.status.success() && dom.contains("</main>"),
        "Chromium did not load {url}: {}\n{dom}",
        String::from_utf8_lossy(&output.stderr)
    );
    dom
}
