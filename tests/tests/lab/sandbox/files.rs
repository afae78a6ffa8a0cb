//! What a command may read and write.

use lab::{Caller, Lab};

use super::{Inside, for_both_callers, outside, run_with};

#[test]
fn only_the_project_and_private_temporary_directories_are_writable() {
    for_both_callers(|lab| {
        outside(lab, "echo note > ~/note; echo host > /tmp/host; mkdir ~/other; ln -s ~/note link");
        let inside = Inside::with(lab, "");

        assert_eq!(inside.can("cat ~/note"), "note\n");
        inside.can("mkdir -p a/b; echo made > a/b/file; mv a/b/file made; ln made a/again");
        inside.can("for place in /tmp /var/tmp /dev/shm; do echo x > $place/own; done; test ! -e /tmp/host");
        inside.cannot([
            "echo x >> ~/note",
            "echo x >> link",
            "touch ~/other/new",
            "touch ../new",
            "chmod 600 ~/note",
            "ln ~/note hard",
            "touch /etc/new",
            "touch /run/new",
            "echo x >> /proc/self/root$HOME/note",
        ]);

        assert_eq!(inside.finish().stderr, "");
        assert_eq!(
            outside(lab, "cat made ~/note; ls /tmp /var/tmp /dev/shm | grep -c own || :"),
            "made\nnote\n0\n"
        );
    });
}

#[test]
fn directories_that_variables_name_are_private_too() {
    let lab = Lab::new();
    outside(
        &lab,
        "mkdir -p ~/tmp /run/user/0 /tmp/fixtures; touch ~/tmp/old /run/user/0/old /tmp/fixtures/data",
    );
    let run = run_with(&lab, "[filesystem]\nallow_read = ['/tmp/fixtures']");
    let inside =
        Inside::start(run.env("TMPDIR", "/root/tmp").env("XDG_RUNTIME_DIR", "/run/user/0"));

    let seen = inside.can("touch ~/tmp/new /run/user/0/new; find ~/tmp /run/user /tmp -type f");

    assert_eq!(seen, "/root/tmp/new\n/run/user/0/new\n/tmp/fixtures/data\n");
    assert!(!lab.exists("/root/tmp/new") && !lab.exists("/run/user/0/new"));
}

#[test]
fn a_project_under_tmp_keeps_its_place() {
    let lab = Lab::with_caller(Caller::User);
    outside(
        &lab,
        "mkdir -p /tmp/job/src /tmp/tools; echo 'echo tool' > /tmp/tools/tool; chmod +x /tmp/tools/tool",
    );
    lab.write("/tmp/script.sh", "tool > out; pwd; touch /tmp/tools/new || ls /tmp/job");

    let run = lab.egresswall("run -- sh /tmp/script.sh").dir("/tmp/job/src");
    let output = run.env("PATH", "/srv/bin:/usr/bin:/bin:/tmp/tools").succeeds();

    assert_eq!(output.stdout, "/tmp/job/src\nsrc\n");
    assert_eq!(lab.read("/tmp/job/src/out"), "tool\n");
}

#[test]
fn the_home_directory_is_writable_only_by_name() {
    let lab = Lab::new();
    for directory in ["/root", "/"] {
        let output = lab.run("", "touch /root/new").dir(directory).fails();
        output.stderr_has("Read-only").stderr_has("because it is not a project's directory");
    }
    assert!(!lab.exists("/root/new"));

    Inside::with(&lab, "allow_write = ['~']").can("touch ~/new");
    assert!(lab.exists("/root/new"));
}

#[test]
fn a_device_is_there_only_by_name() {
    let lab = Lab::new();
    // A harmless stand-in for a GPU.
    outside(&lab, "mount --bind /dev/zero /dev/kmsg");

    Inside::with(&lab, "")
        .can("test ! -e /dev/kmsg; test -z \"$(find /dev -type b 2> /dev/null)\"");
    Inside::with(&lab, "allow_write = ['/dev/kms*']").can("echo x > /dev/kmsg; head -c1 /dev/kmsg");
}

#[test]
fn allow_write_opens_directories_files_and_globs() {
    let lab = Lab::with_caller(Caller::User);
    outside(
        &lab,
        "mkdir -p ~/data/a/out ~/data/b/out ~/data/b/in '/tmp/sh ared'; touch ~/one.log ~/two.log",
    );
    let inside = Inside::with(
        &lab,
        "allow_write = ['~/data/*/out', '~/one.log', '~/.fastlane', '/tmp/sh ared/']",
    );

    inside.can("touch ~/data/a/out/x ~/data/b/out/x ~/.fastlane/x '/tmp/sh ared/x'; echo line >> ~/one.log");
    inside.cannot(["touch ~/data/b/in/x", "echo line >> ~/two.log"]);

    inside.finish();
    outside(
        &lab,
        "ls ~/data/a/out/x ~/data/b/out/x ~/.fastlane/x '/tmp/sh ared/x'; grep line ~/one.log",
    );
}

#[test]
fn a_grant_does_not_follow_a_planted_symlink() {
    let lab = Lab::new();
    outside(&lab, "mkdir ~/.aws ~/private");
    lab.run("", "ln -s ~/private out; ln -s ~/.aws docs").succeeds();

    for line in ["allow_write = ['out']", "allow_write = ['o*']", "allow_read = ['docs']"] {
        let run = run_with(&lab, &format!("[filesystem]\n{line}"));
        run.words("-- true").exits(125).stderr_has("leads through the symlink /root/project/");
    }
    // The same holds for a run that starts further down.
    lab.write("egresswall.toml", "[filesystem]\nallow_write = ['out']");
    outside(&lab, "egresswall trust; mkdir below");
    lab.run("", "true").dir("below").exits(125).stderr_has("leads through the symlink");

    for path in ["/sys/fs/cgroup", "/proc/sys", "/run"] {
        let run = run_with(&lab, &format!("[filesystem]\nallow_write = ['{path}']"));
        run.words("-- true").exits(125).stderr_has("cannot be made writable");
    }
}

#[test]
fn deny_wins_through_symlinks_hard_links_and_renames() {
    for_both_callers(|lab| {
        outside(
            lab,
            "mkdir -p conf/keys ci/jobs deep/er ~/vault
             echo secret | tee conf/keys/key ~/vault/token > /dev/null; echo job > ci/jobs/build
             ln conf/keys/key deep/er/same-key; ln ci/jobs/build deep/same-job
             ln -s conf/keys/key old-link; ln -s ~/vault/token token",
        );
        let policy = "allow_write = ['conf/keys', 'ci/jobs']\nallow_read = ['~/vault']\n\
                      deny_read = ['conf/keys/key', 'token']\ndeny_write = ['ci']";
        for _ in ["this run", "the next"] {
            let inside = Inside::with(lab, policy);
            inside.can("grep job ci/jobs/build deep/same-job; touch conf/keys/other; mv conf/keys/other moved");
            inside.cannot([
                "cat conf/keys/key",
                "cat old-link",
                "cat deep/er/same-key",
                "cat token",
                "cat ~/vault/token",
                "ln -sf conf/keys/key new-link && cat new-link",
                "ln conf/keys/key hard",
                "chmod 644 conf/keys/key",
                "mv conf/keys/key renamed",
                "mv conf/keys conf/renamed",
                "mv conf renamed",
                "rm token",
                "echo x >> ci/jobs/build",
                "echo x >> deep/same-job",
                "ln ci/jobs/build hard",
                "touch ci/new",
                "mv ci renamed",
                "rm -r ci",
                "unshare -Urm umount conf/keys/key",
            ]);
            inside.finish();
        }
        assert_eq!(outside(lab, "cat conf/keys/key ci/jobs/build"), "secret\njob\n");
    });
}

#[test]
fn deny_holds_at_every_mount_of_a_directory() {
    let lab = Lab::new();
    outside(&lab, "mkdir -p ~/vault/inner /srv/whole /srv/part; echo secret > ~/vault/inner/key");
    outside(
        &lab,
        "mount --bind ~ /srv/whole; mount --bind ~/vault/inner /srv/part; cat /srv/whole/vault/inner/key /srv/part/key",
    );

    Inside::with(&lab, "deny_read = ['~/vault']")
        .cannot(["cat /srv/whole/vault/inner/key", "cat /srv/part/key"]);
}

#[test]
fn globs_match_at_any_depth() {
    let lab = Lab::with_caller(Caller::User);
    let hidden = [
        ".env",
        "a/.env.local",
        "a/b/c/d/.envs/x",
        "linked/.env",
        "k/1.pem",
        "x/y/z.key",
        "odd[1]/s",
        "shut/.env",
    ];
    let shown = ["env", "a/x.env", "k/deeper/1.pem", "k/12.pem", "x/z.key", "odd1/s"];
    outside(&lab, "mkdir ~/shared; ln -s ~/shared linked; ln -s .. up; ln -s . self; ln -s / root");
    hidden.iter().chain(&shown).for_each(|path| lab.write(path, "text"));
    // A sandbox can do this to a directory, to keep the next one from looking inside.
    outside(&lab, "chmod 000 shut");

    let inside = Inside::with(
        &lab,
        "deny_read = ['**/.env*', 'k/?.pem', '{x/y,w}/*.{key,p12}', 'odd[[]1]/s']",
    );

    inside.cannot(["chmod 700 shut", "cat ~/shared/.env"]);
    hidden.iter().for_each(|path| inside.cannot([&format!("cat '{path}'")]));
    shown.iter().for_each(|path| assert_eq!(inside.can(&format!("cat '{path}'")), "text"));
    // Wherever it goes, the pattern still matches.
    inside.can("mv a renamed");
    inside.cannot(["cat renamed/.env.local", "mv k renamed-too"]);
}

#[test]
fn a_file_passed_for_reading_cannot_be_written() {
    let lab = Lab::new();
    lab.write("/root/input", "one\ntwo\n");

    let script = "{ egresswall run -- sh -c 'read line; echo x > /dev/stdin || chmod 777 /dev/stdin || echo $line'; cat; } < ~/input";

    assert_eq!(outside(&lab, script), "one\ntwo\n");
    assert_eq!(outside(&lab, "cat ~/input; stat -c %a ~/input"), "one\ntwo\n644\n");
}
