//! What every HTTP client of ours needs.

use std::net::IpAddr;

/// Must come before the first client is built.
pub(crate) fn install_crypto() {
    // An error means that the process has a provider already.
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, which our peers do not require")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// No proxy can reach such a URL.
pub(crate) fn is_loopback(url: &reqwest::Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

/// An error with its causes, outermost first.
pub(crate) fn chain(error: &(dyn std::error::Error + 'static)) -> String {
    anyhow::Chain::new(error).map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
