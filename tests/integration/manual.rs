//! The README and the docs say what is true.

use std::path::PathBuf;

use clap::Parser;

use crate::support::*;

fn files(folder: &str, extension: &str) -> Vec<PathBuf> {
    let paths = project(folder).read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|found| found == extension)).collect()
}

fn pages() -> Vec<(PathBuf, String)> {
    [files("", "md"), files("docs", "md")]
        .concat()
        .into_iter()
        .map(|path| (path.clone(), std::fs::read_to_string(path).unwrap()))
        .collect()
}

fn blocks(language: &str) -> Vec<String> {
    let fence = format!("```{language}\n");
    pages()
        .iter()
        .flat_map(|(_, text)| text.split(&fence).skip(1).map(|rest| rest.split("```").next().unwrap().to_owned()))
        .collect()
}

#[tokio::test]
async fn every_mapping_passes_check_and_the_schema() {
    let world = World::new().await;
    world.write("schema.json", world.hopgate("schema").await.ok().stdout);
    let mappings =
        [blocks("yaml"), files("mappings", "yaml").iter().map(|path| std::fs::read_to_string(path).unwrap()).collect()]
            .concat();
    assert!(mappings.len() >= 5);
    let validate = async || {
        Ran::of(world.program(tool("checks", "check-jsonschema")).args(["--schemafile", "schema.json", "hopgate.yaml"]))
            .await
    };
    for mapping in mappings {
        world.write("hopgate.yaml", mapping);
        world.hopgate("check --deny-warnings").await.ok();
        validate().await.ok();
    }
    world.mapping("queues: {q: {bindngs: []}}");
    validate().await.expect(1, "bindngs");
}

#[test]
fn every_command_parses_and_every_link_leads_somewhere() {
    let makefile = std::fs::read_to_string(project("Makefile")).unwrap();
    let blocks = blocks("sh");
    for line in blocks.iter().flat_map(|block| block.lines()) {
        let words: Vec<_> = line
            .split_whitespace()
            .take_while(|word| !["#", ">"].contains(word))
            .map(|word| word.trim_matches('\''))
            .collect();
        match words[0] {
            "hopgate" => assert!(hopgate::cli::Cli::try_parse_from(&words).is_ok(), "{line}"),
            "make" => assert!(makefile.contains(&format!("\n{}:", words[1])), "{line}"),
            program => assert!(project(program).exists(), "{line}"),
        }
    }
    for (path, text) in pages() {
        for link in text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap()) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name("").join(file) };
            let has_heading = || {
                std::fs::read_to_string(&target)
                    .unwrap()
                    .to_lowercase()
                    .contains(&format!("# {}\n", anchor.replace('-', " ")))
            };
            assert!(target.exists() && (anchor.is_empty() || has_heading()), "{link} in {path:?}");
        }
    }
}

#[tokio::test]
async fn the_readmes_steps_work() {
    let world = World::new().await;
    world.exchange("orders", "topic").await;
    world.queue("billing").await;
    world.bind("billing", "orders", "order.*.paid").await;
    world.write("hopgate.yaml", world.hopgate("import").await.ok().stdout);
    world.hopgate("verify").await.expect(0, "SQS got exactly what RabbitMQ routed");
    let _gateway = world.gateway().await;
    world.cutover("billing mirror").await;
    world.cutover("billing 100%").await;
    world.publish("orders", "order.eu.paid", "{}").await;
    world.receive("billing", 1).await;
    world.hopgate("rollback billing --yes").await.expect(0, "Returned 0 messages");
}

#[test]
fn imports_run_one_way() {
    let order = "problem message contract attribute routing envelope format request flow mapping consumer topology plan change route assess export rabbitmq aws locked bridge migrate admin cli simulation";
    let order: Vec<_> = order.split(' ').collect();
    let mut todo = vec![project("src")];
    while let Some(path) = todo.pop() {
        if path.is_dir() {
            todo.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
            continue;
        }
        let top =
            path.strip_prefix(project("src")).unwrap().iter().next().unwrap().to_str().unwrap().trim_end_matches(".rs");
        let Some(rank) = order.iter().position(|module| *module == top) else {
            assert!(["lib", "main"].contains(&top), "{top} has no place");
            continue;
        };
        let text = std::fs::read_to_string(&path).unwrap();
        let grouped = text
            .split("\nuse crate::{")
            .skip(1)
            .flat_map(|rest| rest.split(';').next().unwrap().split("::{").flat_map(|part| part.split([',', '\n'])));
        for used in grouped
            .chain(text.split("crate::").skip(1))
            .map(|path| path.trim().split(|c: char| !c.is_alphanumeric()).next().unwrap())
        {
            assert!(!order[rank + 1..].contains(&used), "{path:?} imports {used}");
        }
    }
}

/// The files of one module that this text imports, by way of `super` or of what `mod.rs` passes on.
fn imported_siblings(text: &str, index: &str, siblings: &[String]) -> Vec<String> {
    let words = |text: &str| Vec::from_iter(text.split(|c: char| !c.is_alphanumeric() && c != '_').map(String::from));
    let code = text.split("#[cfg(test)]").next().unwrap();
    let paths = code
        .split("super::")
        .skip(1)
        .map(|rest| &rest[..rest.find(if rest.starts_with('{') { [';'; 3] } else { [';', '(', '\n'] }).unwrap()]);
    let named: Vec<_> = paths.flat_map(words).filter(|word| !word.is_empty()).collect();
    let passes_on = |sibling: &String| {
        let start = format!("use {sibling}::");
        let uses = index.split(&start).skip(1);
        uses.flat_map(|rest| words(rest.split(';').next().unwrap())).any(|word| named.contains(&word))
    };
    siblings.iter().filter(|sibling| named.contains(sibling) || passes_on(sibling)).cloned().collect()
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let mut folders = vec![project("src")];
    while let Some(folder) = folders.pop() {
        let paths: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
        folders.extend(paths.iter().filter(|path| path.is_dir()).cloned());
        let read = |name: &str| std::fs::read_to_string(folder.join(name).with_extension("rs")).unwrap_or_default();
        let (index, names) =
            (read("mod"), paths.iter().map(|path| path.file_stem().unwrap().to_str().unwrap().to_owned()));
        let names: Vec<_> = names.filter(|name| !["mod", "tests"].contains(&name.as_str())).collect();
        let has_code = ["fn ", "struct ", "enum "]
            .iter()
            .any(|word| index.lines().any(|line| !line.starts_with("//") && line.contains(word)));
        assert!(
            names.iter().all(|name| read(name).is_empty()) || !has_code,
            "{folder:?}: mod.rs has code that its files could import"
        );
        let mut left: Vec<_> =
            names.iter().map(|name| (name, imported_siblings(&read(name), &index, &names))).collect();
        while let Some(at) = left
            .iter()
            .position(|(name, imports)| !left.iter().any(|(other, _)| other != name && imports.contains(other)))
        {
            left.remove(at);
        }
        assert!(left.is_empty(), "in {folder:?}, some of these import each other: {left:?}");
    }
}
