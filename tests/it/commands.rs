//! What every command shares, and the commands that need no server.

use serde_json::{Value, json};

use crate::support::*;

fn commands(help: &str) -> Vec<&str> {
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names = listed.map_while(|line| line.split_whitespace().next());
    names.filter(|name| *name != "help").collect()
}

#[tokio::test]
async fn every_command_has_examples_a_place_in_the_manual_and_one_line_for_a_mistyped_flag() {
    let manual = std::fs::read_to_string(repo("docs/commands.md")).unwrap();
    let help = reach(&["--help"]).await.ok();
    assert!(commands(&help).contains(&"doctor"), "{help}");
    for name in commands(&help) {
        let help = reach(&[name, "--help"]).await.ok();
        assert!(help.contains("\nExample"), "reach {name} --help has no example");
        assert!(manual.contains(&format!("`reach {name}")), "docs/commands.md lacks {name}");
        let said = reach(&[name, "--jsno"]).await.one_line(2);
        assert!(said.contains("'--jsno'") && said.contains(&format!("reach {name} --help")));
    }
}

#[tokio::test]
async fn the_version_is_the_programs_and_the_protocols() {
    let expected = format!("reach {} (protocol 1.3)\n", env!("CARGO_PKG_VERSION"));
    for flag in ["-v", "-V", "--version"] {
        assert_eq!(reach(&[flag]).await.ok(), expected);
    }
}

#[tokio::test]
async fn bad_input_gives_one_line_that_names_it() {
    let nobody = format!("http://127.0.0.1:{}", free_port());
    for (line, code, words) in [
        ("cal", 2, "'call'"),
        ("call --intnet plan NOBODY", 2, "'--intent'"),
        ("call --intent plan", 2, "<URL>"),
        ("call --intent dream NOBODY", 2, "use one of plan, execute"),
        ("call --intent plan --context-id 12 NOBODY", 2, "not a UUIDv4"),
        ("call --intent plan --body {oops NOBODY", 2, "not JSON"),
        ("call --intent plan --body-file absent.json NOBODY", 2, "cannot read absent.json"),
        ("call --body {} --body-file x NOBODY", 2, "cannot be used with"),
        ("call --timeout 2h NOBODY", 2, "1ms to 15m"),
        ("call --insecure --route a", 2, "cannot be used with"),
        ("call -H nonsense NOBODY", 2, "Name: value"),
        ("call ftp://127.0.0.1/x", 2, "not a URL"),
        ("call /plan", 2, "not a URL"),
        ("call --route a_b --url NOBODY", 2, "not a DNS label"),
        ("call --route a NOBODY", 2, "give a path"),
        ("call --intent plan NOBODY", 3, "cannot reach"),
        ("call --intent plan --route a --url NOBODY", 3, "AGENT_REACH_URL"),
        ("discover NOBODY", 3, "cannot reach"),
        ("agents --url NOBODY", 3, "cannot reach"),
        ("replay s1 --url NOBODY", 3, "cannot reach"),
        ("replay s1 --console NOBODY", 3, "reach console"),
        ("replay ../x", 2, "session id"),
        ("drain --url NOBODY", 3, "cannot reach"),
        ("doctor --url NOBODY", 3, "cannot reach"),
        ("doctor --config absent.yaml", 2, "cannot read absent.yaml"),
        ("sidecar --config absent.yaml", 2, "cannot read absent.yaml"),
        ("check absent.yaml", 2, "absent.yaml"),
        ("inject absent.yaml", 2, "absent.yaml"),
        ("dev absent.yaml", 2, "absent.yaml"),
        ("debug-sign --key-env NO_SUCH_KEY", 2, "NO_SUCH_KEY holds no key"),
        ("debug-sign --signature v1=00", 2, "t=<unix seconds>"),
        ("completions dos", 2, "bash"),
    ] {
        let line = line.replace("NOBODY", &nobody);
        let said = reach(&line.split(' ').collect::<Vec<_>>()).await.one_line(code);
        assert!(said.contains(words), "reach {line}: {said}");
    }
}

#[tokio::test]
async fn with_json_an_error_is_one_document_too() {
    let nobody = format!("127.0.0.1:{}", free_port());
    for (args, code) in
        [(["agents", "--json", "--url", &nobody], 3), (["agents", "--json", "--x", ""], 2)]
    {
        let said = reach(&args).await.json(code);
        assert!(said["ok"] == false && said["error"].is_string(), "{said}");
    }
}

#[tokio::test]
async fn debug_sign_gives_the_published_vectors_and_finds_what_differs() {
    let vectors = std::fs::read(repo("docs/signature-vectors.json")).unwrap();
    let vectors: Vec<Value> = serde_json::from_slice(&vectors).unwrap();
    assert_eq!(vectors.len(), 4);
    for vector in vectors {
        let text = |name: &str| vector[name].as_str().unwrap();
        let sign = async |key: &str, more: &[&str]| {
            let mut command = reach_command(&[
                "debug-sign",
                "--method",
                text("method"),
                "--target",
                text("target"),
            ]);
            for (name, value) in vector["headers"].as_object().unwrap() {
                let flag = name.to_lowercase().replace("agent-reach-", "--");
                match vector["body"].as_str().filter(|_| flag == "--body-hash") {
                    Some(body) => command.args(["--body", body]),
                    None => command.args([&flag, value.as_str().unwrap()]),
                };
            }
            command.args(more).env("SOME_KEY", key).args(["--key-env", "SOME_KEY"]);
            run(command).await
        };
        let (key, time, signature) = (text("key"), vector["t"].to_string(), text("signature"));
        let wanted = json!({"signing_string": text("signing_string"), "signature": signature});
        assert_eq!(sign(key, &["--time", &time, "--json"]).await.json(0), wanted);
        let shown = sign(key, &["--signature", signature]).await.ok();
        assert!(shown.contains(text("signing_string")) && shown.contains(signature), "{shown}");
        assert!(shown.contains("matches") && !shown.contains(key));

        let other_key = sign("another", &["--signature", signature]).await.failed();
        assert!(other_key.contains("use the same key"), "{other_key}");
        let other_line = sign(key, &["--signature", signature, "--claims", "x"]).await.failed();
        assert!(other_line.contains("a line differs"), "{other_line}");
    }
}

#[tokio::test]
async fn configure_keeps_the_name_of_the_variable_and_never_a_key() {
    let home = tempfile::tempdir().unwrap();
    let reach = async |args: &[&str]| {
        let mut command = reach_command(args);
        command
            .env("XDG_CONFIG_HOME", home.path())
            .env("MY_KEY", "example-key-for-test-vectors-only");
        run(command).await
    };
    assert_eq!(reach(&["configure", "--json"]).await.json(0)["key_env"], "AGENT_REACH_KEY");
    let saved = reach(&["configure", "--key-env", "MY_KEY", "--json"]).await.json(0);
    assert_eq!(saved["key_ids"], json!(["afb3ee3b"]));
    assert!(reach(&["debug-sign"]).await.ok().contains("kid=afb3ee3b"));

    for key in ["sk-live-1234", "deadbeef00112233", "DEADBEEF00112233"] {
        assert!(!reach(&["configure", "--key-env", key]).await.one_line(2).contains(key));
    }
    let file = saved["file"].as_str().unwrap();
    assert_eq!(std::fs::read_to_string(file).unwrap(), "key_env: \"MY_KEY\"\n");
    write_file(file, "\u{feff}\r\nkey_env: MY_KEY\r\n");
    assert!(reach(&["configure"]).await.ok().contains("afb3ee3b"));
    write_file(file, "key_env: [");
    assert!(reach(&["debug-sign"]).await.one_line(2).contains("cli.yaml"));
    reach(&["configure", "--key-env", "MY_KEY"]).await.ok();
}

#[tokio::test]
async fn bash_completes_commands_and_flags() {
    let complete = async |words: &str| {
        let script = format!(
            r#"source <("$0" completions bash); COMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
               _reach reach "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[*]}}""#
        );
        run(command("bash", &["-c", &script, env!("CARGO_BIN_EXE_reach")])).await.ok()
    };
    assert_eq!(complete("reach doc").await, "doctor\n");
    assert_eq!(complete("reach call --body-").await, "--body-file\n");
    for shell in ["zsh", "fish", "PowerShell"] {
        assert!(reach(&["completions", shell]).await.ok().contains("debug-sign"));
    }
}
