//! Writes the headers and the C entry points into the directory that its argument names.

mod table;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use table::{Routine, split_declaration};

fn main() -> std::io::Result<()> {
    let directory = PathBuf::from(std::env::args_os().nth(1).expect("an output directory"));
    let all = table::routines();
    let (extensions, standard): (Vec<_>, Vec<_>) = all
        .iter()
        .partition(|routine| routine.name.starts_with("shmemx_"));
    let generics = generics(&standard);
    let forwarded: BTreeSet<String> = all.iter().filter_map(forwarded_prototype).collect();

    let write = |name: &str, text: String| std::fs::write(directory.join(name), text);
    write(
        "shmem.h",
        include_str!("../../../c/shmem.h.in")
            .replace("@PROTOTYPES@", &prototypes(standard.iter().copied(), ""))
            .replace("@OVERLOADS@", &overloads(&generics, &standard))
            .replace(
                "@GENERICS@",
                &generics.iter().map(generic_macro).collect::<String>(),
            ),
    )?;
    write(
        "shmemx.h",
        include_str!("../../../c/shmemx.h.in").replace("@PROTOTYPES@", &prototypes(extensions, "")),
    )?;
    write(
        "pshmem.h",
        include_str!("../../../c/pshmem.h.in").replace("@PROTOTYPES@", &prototypes(&all, "p")),
    )?;
    write(
        "entries.c",
        include_str!("../../../c/entries.c.in")
            .replace("@PROTOTYPES@", &String::from_iter(forwarded))
            .replace(
                "@DEFINITIONS@",
                &all.iter().map(definition).collect::<String>(),
            ),
    )
}

fn signature(routine: &Routine, name: &str) -> String {
    let parameters = match routine.parameters.join(", ") {
        none if none.is_empty() => "void".to_owned(),
        some => some,
    };
    format!("{}{name}({parameters})", routine.result)
}

fn arguments(routine: &Routine) -> Vec<&str> {
    let names = routine
        .parameters
        .iter()
        .map(|one| split_declaration(one).1);
    names.collect()
}

fn prototypes<'a>(routines: impl IntoIterator<Item = &'a Routine>, prefix: &str) -> String {
    let declare =
        |routine: &Routine| signature(routine, &format!("{prefix}{}", routine.name)) + ";\n";
    routines.into_iter().map(declare).collect()
}

/// Whether the Rust function takes a context that the routine's caller does not give.
fn implies_context(routine: &Routine) -> bool {
    routine.has_context_form && !routine.takes_context()
}

/// The Rust function behind `routine`, which takes buffers of any type.
fn forwarded_prototype(routine: &Routine) -> Option<String> {
    let mut types = vec!["const struct call *"];
    types.extend(implies_context(routine).then_some("shmem_ctx_t "));
    types.extend(
        routine
            .parameters
            .iter()
            .map(|one| match split_declaration(one) {
                (_, "dest" | "source") if one.starts_with("const") => "const void *",
                (_, "dest") => "void *",
                (other, _) => other,
            }),
    );
    let name = routine.forwards_to.as_ref()?;
    Some(format!("{}{name}({});\n", routine.result, types.join(", ")))
}

/// The routine under its profiling name. Its own is a weak alias, so that a tool can replace it.
fn definition(routine: &Routine) -> String {
    let Routine {
        name,
        of,
        op,
        atomic,
        ..
    } = routine;
    let mut body = routine.body.clone();
    if let Some(function) = &routine.forwards_to {
        let mut given = vec!["call"];
        given.extend(implies_context(routine).then_some("ctx"));
        given.extend(arguments(routine));
        let keyword = if routine.result == "void " {
            ""
        } else {
            "return "
        };
        body = format!("    {keyword}{function}({});\n", given.join(", "));
    }
    if body.contains(" ctx") && !routine.takes_context() {
        body.insert_str(0, "    shmem_ctx_t ctx = SHMEM_CTX_DEFAULT;\n");
    }
    if body.contains("(call") {
        let (bytes, element) = (of.bytes, of.element);
        let fields = format!("{bytes}, {element}, {op}, {atomic}, \"{name}\"");
        body.insert_str(
            0,
            &format!("    static const struct call call[] = {{{{{fields}}}}};\n"),
        );
    }
    format!(
        "{} {{\n{body}}}\n__typeof__(p{name}) {name} __attribute__((weak, alias(\"p{name}\")));\n",
        signature(routine, &format!("p{name}"))
    )
}

/// The routines behind each generic name, one for each type that C can tell apart.
type Generics<'a> = BTreeMap<&'a str, Vec<&'a Routine>>;

fn generics<'a>(routines: &[&'a Routine]) -> Generics<'a> {
    let mut generics = Generics::new();
    for &routine in routines {
        let Some(name) = &routine.generic else {
            continue;
        };
        let key = |routine: &Routine| (routine.of.identity, routine.takes_context());
        let chosen = generics.entry(name).or_default();
        if !chosen.iter().any(|other| key(other) == key(routine)) {
            chosen.push(routine);
        }
    }
    generics
}

fn overloads(generics: &Generics, functions: &[&Routine]) -> String {
    let mut text = String::new();
    for (&name, routines) in generics {
        // A few generic names are also older functions, which stand for one of the types.
        let older = functions.iter().find(|function| function.name == name);
        for routine in routines {
            if older.is_none_or(|older| older.parameters != routine.parameters) {
                let call = format!("{}({})", routine.name, arguments(routine).join(", "));
                text += &format!("inline {} {{ return {call}; }}\n", signature(routine, name));
            }
        }
    }
    text
}

/// Selects by the first buffer, which may follow a context or a team.
fn generic_macro((name, routines): (&&str, &Vec<&Routine>)) -> String {
    let associations = |with_context: bool| {
        let mut text = String::new();
        for routine in routines
            .iter()
            .filter(|routine| routine.takes_context() == with_context)
        {
            let buffer = routine.parameters.iter().find(|one| one.contains('*'));
            let is_const = buffer.is_some_and(|buffer| buffer.starts_with("const"));
            for qualifier in ["", "volatile ", "const "]
                .iter()
                .take(2 + usize::from(is_const))
            {
                text += &format!(
                    "    {qualifier}{} *: {}, \\\n",
                    routine.of.c_type, routine.name
                );
            }
        }
        text + "    default: farspan_shmem_unsupported_type"
    };
    let select = |place, associations| {
        format!("_Generic(FARSPAN_SHMEM_{place}(__VA_ARGS__), \\\n{associations})")
    };
    let selection = if routines[0].has_context_form {
        let by_second = select("2ND", associations(true));
        select(
            "1ST",
            format!("    shmem_ctx_t: {by_second}, \\\n{}", associations(false)),
        )
    } else if routines[0].parameters[0].starts_with("shmem_team_t") {
        select("2ND", associations(false))
    } else {
        select("1ST", associations(false))
    };
    format!("#define {name}(...) {selection}(__VA_ARGS__)\n")
}
