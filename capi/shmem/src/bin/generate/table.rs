//! Reads the two tables, whose heads describe them, and expands them into single routines.

use farspan::Op;
use farspan::raw::{AtomicKind, ElementType};

const TYPES: &str = include_str!("../../../c/types.table");
const ROUTINES: &str = include_str!("../../../c/routines.table");

/// The element code of a type that farspan does not have.
const NO_ELEMENT: u8 = u8::MAX;

/// A row of types.table.
#[derive(Clone, Default)]
pub struct Type {
    pub name: &'static str,
    pub c_type: &'static str,
    pub bytes: usize,
    pub element: u8,
    /// The name of the type that C takes it for.
    pub identity: &'static str,
    sets: Vec<&'static str>,
}

/// One function of the library.
#[derive(Clone)]
pub struct Routine {
    pub result: String,
    pub name: String,
    /// Each as it is declared, such as `const int *source`.
    pub parameters: Vec<String>,
    /// The Rust function that gets its arguments, if it has no body.
    pub forwards_to: Option<String>,
    pub body: String,
    pub of: Type,
    pub op: u8,
    pub atomic: u8,
    /// Whether it is one of a pair, with and without a context.
    pub has_context_form: bool,
    pub generic: Option<String>,
}

fn lines(table: &'static str) -> impl Iterator<Item = &'static str> {
    table
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
}

fn types() -> Vec<Type> {
    let row = |line: &'static str| {
        let cells: Vec<&str> = line.split('|').map(str::trim).collect();
        let [name, c_type, element, same_as, sets] = cells[..] else {
            panic!("not five columns: {line}");
        };
        let element = match element {
            "char" if std::ffi::c_char::MIN == 0 => "u8",
            "char" => "i8",
            other => other,
        };
        let known = (0..NO_ELEMENT)
            .filter_map(ElementType::from_code)
            .find(|known| known.to_string() == element);
        Type {
            name,
            c_type,
            bytes: known.map_or_else(|| element.parse().expect(line), ElementType::bytes),
            element: known.map_or(NO_ELEMENT, ElementType::code),
            identity: if same_as.is_empty() { name } else { same_as },
            sets: sets.split(' ').collect(),
        }
    };
    lines(TYPES).map(row).collect()
}

/// Every routine, in the order of the table.
pub fn routines() -> Vec<Routine> {
    let types = types();
    let mut lines = lines(ROUTINES).peekable();
    let (mut directives, mut routines) = (Vec::new(), Vec::new());
    while let Some(line) = lines.next() {
        if line.starts_with('@') {
            directives = vec![line];
            directives.extend(std::iter::from_fn(|| {
                lines.next_if(|line| line.starts_with('@'))
            }));
            continue;
        }
        let mut text = format!("{line}\n");
        while let Some(body) = lines.next_if(|line| line.starts_with(' ')) {
            text += &format!("{body}\n");
        }
        for directive in &directives {
            expand(directive, &text, &types, &mut routines);
        }
    }
    routines
}

fn expand(directive: &str, text: &str, types: &[Type], routines: &mut Vec<Routine>) {
    let words: Vec<&str> = directive.split(' ').skip(1).collect();
    let mut chosen: Vec<Type> = types.to_vec();
    chosen.retain(|row| row.sets.iter().any(|set| words.contains(set)));
    if chosen.is_empty() {
        chosen.push(Type::default());
    }
    let repeated = words.iter().find_map(|word| word.split_once('='));
    let (key, values) = repeated.unwrap_or(("KEY", ""));
    for value in values.split(',') {
        let (spelling, kind) = value.split_once(':').unwrap_or((value, value));
        let text = text.replace(key, spelling);
        for of in &chosen {
            let mut routine = Routine::parse(&text, of, words.contains(&"generic"));
            routine.has_context_form = words.contains(&"ctx");
            match key {
                "OP" => routine.op = op_code(kind),
                "AMO" => routine.atomic = atomic_code(kind),
                _ => {}
            }
            let with_context = routine.has_context_form.then(|| routine.with_context());
            routines.push(routine);
            routines.extend(with_context);
        }
    }
}

fn named<T: std::fmt::Debug>(name: &str, all: impl IntoIterator<Item = T>) -> T {
    all.into_iter()
        .find(|one| format!("{one:?}") == name)
        .expect(name)
}

fn op_code(name: &str) -> u8 {
    use Op::*;
    named(name, [Sum, Product, Min, Max, And, Or, Xor]).code()
}

fn atomic_code(name: &str) -> u8 {
    use AtomicKind::*;
    named(name, [Fetch, Swap, CompareSwap, Add, And, Or, Xor]) as u8
}

/// Splits a declaration such as `void *dest` into its type and its name.
pub fn split_declaration(declaration: &str) -> (&str, &str) {
    declaration.split_at(declaration.rfind([' ', '*']).map_or(0, |at| at + 1))
}

impl Routine {
    fn parse(text: &str, of: &Type, generic: bool) -> Self {
        let is_half = of.c_type.starts_with("shmemx_");
        let data = if is_half { "void" } else { of.c_type };
        let text = text.replace("TYPE", of.c_type).replace("DATA", data);
        let (head, body) = text.split_once('\n').expect("a line");
        let (declaration, rest) = head.split_once('(').expect(head);
        let (parameters, rest) = rest.split_once(')').expect(head);
        let (result, pattern) = split_declaration(declaration);
        let name = match pattern.split_once("NAME_") {
            Some((prefix, rest)) if of.c_type == "void" => {
                let (verb, suffix) = rest.split_at(rest.find('_').unwrap_or(rest.len()));
                format!("{prefix}{verb}{}{suffix}", of.name)
            }
            Some((_, rest)) if is_half => format!("shmemx_{}_{rest}", of.name),
            _ => pattern.replace("NAME", of.name),
        };
        let parameters = parameters
            .split(", ")
            .filter(|&parameter| parameter != "void");
        Self {
            result: result.to_owned(),
            name,
            parameters: parameters.map(str::to_owned).collect(),
            forwards_to: rest
                .strip_prefix(" => ")
                .map(|name| format!("farspan_shmem_{name}")),
            body: body.to_owned(),
            of: of.clone(),
            op: 0,
            atomic: 0,
            has_context_form: false,
            generic: (generic && data != "void").then(|| pattern.replace("NAME_", "")),
        }
    }

    fn with_context(&self) -> Self {
        let mut routine = self.clone();
        routine.name = self.name.replacen('_', "_ctx_", 1);
        routine.parameters.insert(0, "shmem_ctx_t ctx".to_owned());
        routine
    }

    pub fn takes_context(&self) -> bool {
        self.parameters
            .first()
            .is_some_and(|first| first == "shmem_ctx_t ctx")
    }
}
