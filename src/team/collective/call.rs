//! What a rank says about the collective that it is in.

use farspan_accumulate::{ElementType, Op};
use std::fmt;

const NAME_BYTES: usize = 24;
const OPS: [Op; 7] = [
    Op::Sum,
    Op::Product,
    Op::Min,
    Op::Max,
    Op::And,
    Op::Or,
    Op::Xor,
];

/// Everything that the members of a collective must agree on. Absent fields are all ones.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub(super) struct Call {
    name: [u8; NAME_BYTES],
    count: u64,
    root: u32,
    element: u16,
    op: u16,
}

impl Call {
    #[inline]
    pub(super) fn named(name: &str) -> Self {
        let mut padded = [0; NAME_BYTES];
        let length = name.len().min(NAME_BYTES);
        padded[..length].copy_from_slice(&name.as_bytes()[..length]);
        Self {
            name: padded,
            count: u64::MAX,
            root: u32::MAX,
            element: u16::MAX,
            op: u16::MAX,
        }
    }

    pub(super) fn with_count(self, count: usize) -> Self {
        let count = count as u64;
        Self { count, ..self }
    }

    pub(super) fn with_root(self, root: usize) -> Self {
        let root = root as u32;
        Self { root, ..self }
    }

    pub(super) fn with_element(self, element: ElementType) -> Self {
        let element = element.code().into();
        Self { element, ..self }
    }

    pub(super) fn with_op(self, op: Op) -> Self {
        let op = op.code().into();
        Self { op, ..self }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut details = Vec::new();
        if let Some(op) = OPS.iter().find(|op| self.op == op.code().into()) {
            details.push(op.to_string());
        }
        let element = u8::try_from(self.element)
            .ok()
            .and_then(ElementType::from_code);
        match (self.count, element) {
            (u64::MAX, None) => {}
            (u64::MAX, Some(element)) => details.push(element.to_string()),
            (count, None) => details.push(format!("{count} bytes")),
            (count, Some(element)) => details.push(format!("{count} x {element}")),
        }
        if self.root != u32::MAX {
            details.push(format!("root {}", self.root));
        }
        f.write_str(String::from_utf8_lossy(&self.name).trim_end_matches('\0'))?;
        if !details.is_empty() {
            write!(f, "({})", details.join(", "))?;
        }
        Ok(())
    }
}
