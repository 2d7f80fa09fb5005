//! Against a peer that behaves on the wire as an adapter does.

use super::sockets::compile;
use super::total;
use crate::support::{Launch, ROCE, Sandbox};

#[test]
fn cnps_naks_and_the_icrc_are_as_a_card_needs_them() {
    need!("infiniband/verbs.h");
    let sandbox = Sandbox::new(ROCE);
    let program = compile(&sandbox, "card");
    for (case, counter, least) in [
        ("a_switchs_mark_draws_a_cnp_and_ours_is_taken", "congestion_notices", 6),
        ("an_overrun_draws_a_cnp_and_a_second_nak", "repeated_naks", 1),
        ("a_packet_that_is_lost_twice_draws_two_naks", "repeated_naks", 2),
        ("damage_that_mimics_an_identification_is_dropped", "dropped_bad_icrc", 198),
    ] {
        let log = sandbox.run(&program).arg(case).env("NICLESS_LOG", "info").succeed().stderr;
        assert!(total(&log, counter) >= least, "{case}: {log}");
    }
}
