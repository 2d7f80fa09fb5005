//! Entries that are in the target already lose no setuid or setgid bit, and folders are not opened to others.

use super::resume::hold;
use super::scene::{AWKWARD_TREE, MIB, Received, Scene};
use crate::support::Launch;

/// The change time moves with every write, mode and time.
fn look(scene: &Scene, paths: &str) -> String {
    scene.shell(&format!("find {paths} -printf '%p %m %T@ %C@ %i\\n' | cat -v | sort"))
}

fn modes(scene: &Scene, paths: &str) -> String {
    scene.shell(&format!("cd to; stat -c %a {paths} | xargs")).trim().into()
}

#[test]
fn receiving_into_the_source_changes_nothing() {
    let scene = Scene::new(&format!("{AWKWARD_TREE} chmod 6755 a/1; chmod 1644 a/4095; chmod 2775 a a/b; ln a/1 twin"));
    let before = look(&scene, "from/tree");
    let receive = |more: &[&str]| {
        let sending = scene.send(&["from/tree"]);
        Received::of(scene.command(&[], &["receive", &sending.ticket, "--json", "--to", "from"]).args(more).start(), 0);
        sending.finish(0);
    };
    receive(&[]);
    assert_eq!(look(&scene, "from/tree"), before);

    // A read-only folder is opened for a while, in case that a file in it turns out to differ.
    let others = "from/tree ! -name read-only";
    let before = look(&scene, others);
    receive(&["--overwrite"]);
    assert_eq!(look(&scene, others), before);
    assert_eq!(scene.shell("stat -c %a from/tree/read-only"), "555\n");
}

#[test]
fn equal_entries_get_the_senders_attributes_where_that_is_harmless() {
    let scene = Scene::new(
        "mkdir -p from/d/private from/d/team from/d/idle; cd from/d; echo 1 | tee setuid secret older; ln -s 1 link
         chmod 755 setuid; chmod 750 idle; cd ../..; cp -a from to; echo new | tee from/d/private/new from/d/team/new; cd to/d
         chmod 4755 setuid; chmod 600 secret; chmod 700 private; chmod 2770 team; chmod 755 idle; touch -h -d 2001-01-01 older link idle",
    );
    let before = look(&scene, "to/d/setuid");
    let received = scene.transfer(&["from/d"], &[], 0).says("keeps its mode 700");
    assert_eq!((received.number("kept"), received.number("files_received")), (0, 2));
    assert_eq!(look(&scene, "to/d/setuid"), before);
    assert_eq!(modes(&scene, "d/secret d/idle d/private d/team"), "644 750 700 2770");
    let times = |side| scene.shell(&format!("cd {side}/d; stat -c %y older link idle private team"));
    assert_eq!(times("to"), times("from"));

    scene.shell("touch -d 2002-02-02 from/d/setuid");
    assert_eq!(scene.transfer(&["from/d"], &["--overwrite"], 0).number("bytes_received"), 0);
    assert_eq!(modes(&scene, "d/setuid d/secret d/private d/team"), "4755 644 755 2770");
    scene.shell("test ! to/d/setuid -nt from/d/setuid");
}

#[test]
fn a_sender_cannot_open_a_setuid_program_to_others() {
    let scene = Scene::new("echo 1 >from/tool; chmod 755 from/tool; cp -a from to; chmod 4700 to/tool");
    scene.transfer(&["from/tool"], &[], 3);
    assert_eq!(modes(&scene, "tool"), "4700");
    assert_eq!(scene.transfer(&["from/tool"], &["--overwrite"], 0).number("files_received"), 1);
    assert_eq!(modes(&scene, "tool"), "755");
}

#[test]
fn a_resume_tells_its_own_folders_from_those_that_were_there() {
    let scene = Scene::new(
        "mkdir -p from/d/made from/d/private from/d/locked to/d/private to/d/locked; chmod 750 from/d/made
         head -c 20M /dev/urandom >from/d/locked/file; chmod 700 to/d/private; chmod 550 to/d/locked",
    );
    hold(&scene, &scene.send(&["from/d"]), 20 * MIB);
    scene.transfer(&["from/d"], &[], 0);
    assert_eq!(modes(&scene, "d/made d/private d/locked"), "750 700 550");
    assert_eq!(scene.shell("cmp from/d/locked/file to/d/locked/file; ls -A to"), "d\n");
}
