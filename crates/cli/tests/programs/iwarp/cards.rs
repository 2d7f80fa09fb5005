//! The MPA handshake with Intel's and Chelsio's adapters, as `tests/iwarp/card.py` plays them.

use super::actors::{NEAR, Place, Stage, listening, wait_for_word};
use crate::support::{Launch, wait_until};

#[test]
fn a_card_takes_our_reply_and_our_rejection_at_any_read_depth() {
    need!("rdma/rdma_cma.h", "ip", "nsenter", "python3");
    let Some(stage) = Stage::new() else { return };
    for driver in ["irdma", "cxgb4", "cxgb4-rev1"] {
        for (steps, outcome) in [
            ("depth 0 accept await-end", "established"),
            ("accept await-end", "established"),
            ("reject", "rejected busy"),
        ] {
            let server = listening(stage.actor(Place::Near, &format!("listen {NEAR} 7000 {steps}")));
            let card = stage.card(Place::Far, &format!("connect {driver} {NEAR} 7000")).start();
            assert_eq!(card.finish().expect_status(0).stdout.trim(), outcome, "{driver}, {steps}");
            server.finish().expect_status(0);
        }
    }
}

#[test]
fn a_card_takes_our_request_and_we_its_rejection() {
    need!("rdma/rdma_cma.h", "ip", "nsenter", "python3");
    let Some(stage) = Stage::new() else { return };
    for driver in ["irdma", "cxgb4"] {
        for depth in [0, 4] {
            let card = listening(stage.card(Place::Near, &format!("listen {driver} {NEAR} 7000 accept")));
            stage.actor(Place::Far, &format!("depth {depth} connect {NEAR} 7000 await-end")).succeed();
            wait_for_word(&card, "established");
        }
        let _card = listening(stage.card(Place::Near, &format!("listen {driver} {NEAR} 7000 reject")));
        let client = stage.actor(Place::Far, &format!("connect {NEAR} 7000")).finish();
        assert_eq!(client.stdout.trim(), "RDMA_CM_EVENT_REJECTED -111 'no'", "{driver}");
    }
}

/// TCP's handshake takes a while here, so the request is sent once the socket becomes writable.
#[test]
fn a_reply_that_comes_before_we_have_left_the_send_is_taken() {
    need!("rdma/rdma_cma.h", "ip", "nft", "nsenter", "python3", "strace");
    let Some(stage) = Stage::new() else { return };
    let card = listening(stage.card(Place::Near, &format!("listen irdma {NEAR} 7000 accept")));
    let chain = "chain input { type filter hook input priority 0; tcp dport 7000 counter drop; }";
    stage.hosts.configure(0, &format!("nft 'table inet wall {{ {chain}; }}'"));
    let client = stage.slow_actor(Place::Far, &format!("connect {NEAR} 7000 await-end")).start();
    wait_until("its first SYN is lost", || !stage.hosts.configure(0, "nft list ruleset").contains("packets 0 "));
    stage.hosts.configure(0, "nft flush ruleset");
    client.finish().expect_status(0);
    wait_for_word(&card, "established");
}
