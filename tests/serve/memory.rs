//! On the CPU, the server's resident memory follows what requests use.
#![cfg(target_os = "linux")]

use serde_json::json;

use crate::server::{Server, TEXT};
use crate::{LLAMA, ask, command, whole};

fn peak_mebibytes(server: &Server) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.child.id())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kibibytes = peak.unwrap().trim().trim_end_matches(" kB");
    kibibytes.parse::<usize>().unwrap() >> 10
}

#[test]
fn a_large_kv_cache_takes_no_memory_until_it_is_used() {
    let [small, large] = ["1", "1024"].map(|mebibytes| {
        let server = Server::start(command(LLAMA, &["--kv-cache", mebibytes]));
        let reply = whole(&server, TEXT, &ask(json!({})));
        (peak_mebibytes(&server), reply["choices"].clone())
    });
    assert_eq!(small.1, large.1);
    // A huge page for each layer may be touched.
    assert!(large.0 < small.0 + 16, "{small:?} and {large:?}");
}

#[test]
fn the_size_of_the_kv_cache_is_printed() {
    let mut server = Server::start(command(LLAMA, &["--kv-cache", "3"]));
    server.signal("TERM");
    let (_, log) = server.wait();
    // A token takes 4 bytes × 2 layers × 2 KV heads × 16.
    assert!(log.contains("12288 tokens in 3.0 MiB"), "{log}");
}
