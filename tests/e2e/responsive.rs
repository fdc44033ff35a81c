//! Clients that ask too much, or say nothing, hold up nobody else.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::unix::net::UnixStream;

use crate::harness::*;

const SITE: &str = "127.0.0.1:9787";

fn ask(request: &str) -> UnixStream {
    let mut socket = UnixStream::connect(dir().join("state/control.sock")).unwrap();
    socket.write_all(format!("{request}\n").as_bytes()).unwrap();
    socket
}

#[test]
fn long_history_queries_wait_for_each_other_and_end_when_their_clients_leave() {
    sandbox(policy("", ""), "", || {
        kill_service();
        let rows = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 100000)
                    INSERT INTO events SELECT NULL, strftime('%s') * 1000, 'old', NULL, 't-a-[0-15]', '[]', '', NULL FROM n";
        rusqlite::Connection::open(dir().join("state/journal.db")).unwrap().execute(rows, []).unwrap();
        revive_service();
        // Nobody reads the first answer, so its turn lasts until it leaves.
        let mut clients: Vec<_> = (0..60).map(|_| ask(r#"{"events":{"limit":100000}}"#)).collect();
        run("ebbtide pause --dry-run; ebbtide hold t-a-3; ebbtide status; ebbtide why t-a-0");
        let mut begun = 0;
        for client in &mut clients {
            client.set_nonblocking(true).unwrap();
            let mut start = [0; 5];
            begun += usize::from(client.read_exact(&mut start).is_ok() && start == *b"{\"Ok\"");
        }
        assert!(begun <= 1, "{begun} of one user's queries ran at once");
        run("srun true");

        // If those that remain were worked off, this would run into its limit of waiting.
        clients.extend((0..60).map(|_| ask(r#"{"events":{"limit":100000}}"#)));
        drop(clients);
        assert_eq!(events("--kind held").len(), 1);

        let mut half_closed = ask(r#"{"events":{"limit":20000}}"#);
        half_closed.shutdown(Shutdown::Write).unwrap();
        let mut answer = String::new();
        half_closed.read_to_string(&mut answer).unwrap();
        assert_eq!(answer.matches("\"kind\"").count(), 20_000);
    });
}

#[test]
fn idle_and_slow_http_clients_make_way_for_a_scrape() {
    sandbox(policy("", ""), "", || {
        let connect = |index: usize| {
            let mut client = TcpStream::connect(SITE).unwrap();
            client.write_all([&b""[..], b"GET /metrics HTTP/1.1\r\nHost: loc"][index % 2]).unwrap();
            client
        };
        let mut clients: Vec<_> = (0..600).map(connect).collect();
        assert!(run(&format!("curl -sSf {SITE}/metrics")).contains("ebbtide_ready 1"));
        // The scrape has not waited for the others to time out.
        let mut is_open = |index: usize| {
            clients[index].set_nonblocking(true).unwrap();
            clients[index].read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
        };
        assert_eq!((is_open(0), is_open(599)), (false, true));
    });
}
