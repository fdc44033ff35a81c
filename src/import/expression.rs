//! The Terraform expressions inside a blueprint's `$(…)`, evaluated as they are read.
//!
//! A part without a value is passed on like any other, so a branch that is not taken may have none.

use serde_json::Value;

use super::functions::{self, text_of};
use super::scope::{Outcome, Scope, Unknown, all, because};

/// Loosest first. Within a level, an operator comes before its own prefix.
const OPERATORS: [&[&str]; 6] =
    [&["||"], &["&&"], &["==", "!="], &["<=", ">=", "<", ">"], &["+", "-"], &["*", "/", "%"]];

/// The outer error ends the reading; the inner one is a part that was read and has no value.
type Read<T = Outcome> = Result<T, Unknown>;

/// A string's value: that of its expression if it is one, or else its text with each filled in.
pub(super) fn interpolate(text: &str, scope: &Scope) -> Outcome {
    scope.spend(text.len())?;
    // `gcluster expand` writes this form.
    if let Some(rest) = text.trim().strip_prefix("((").filter(|rest| rest.ends_with("))")) {
        let mut reader = Reader { rest, scope };
        let value = reader.expression()?;
        reader.expect("))")?;
        return if reader.rest.is_empty() { value } else { reader.unexpected() };
    }
    let (mut reader, mut parts) = (Reader { rest: text, scope }, Vec::new());
    while let Some((before, after)) = reader.rest.split_once("$(") {
        reader.rest = after;
        if let Some(before) = before.strip_suffix('\\') {
            parts.push(Ok(format!("{before}$(").into()));
            continue;
        }
        parts.extend((!before.is_empty()).then(|| Ok(before.into())));
        parts.push(reader.expression()?);
        reader.expect(")")?;
    }
    let ends_block = parts.len() == 1 && reader.rest == "\n";
    parts.extend((!reader.rest.is_empty() && !ends_block).then(|| Ok(reader.rest.into())));
    joined(parts)
}

fn joined(parts: Vec<Outcome>) -> Outcome {
    let mut values = all(parts)?;
    match values.len() {
        1 => Ok(values.remove(0)),
        _ => values.iter().map(text_of).collect::<Outcome<String>>().map(Value::String),
    }
}

struct Reader<'a> {
    rest: &'a str,
    scope: &'a Scope,
}

impl<'a> Reader<'a> {
    fn unexpected<T>(&self) -> Read<T> {
        match self.rest.chars().take(20).collect::<String>() {
            next if next.is_empty() => because("the expression is not closed"),
            next => because(format!("import cannot read the expression at {next:?}")),
        }
    }

    fn eat(&mut self, token: &str) -> bool {
        self.rest = self.rest.trim_start();
        self.rest.strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    fn expect(&mut self, token: &str) -> Read<()> {
        if self.eat(token) { Ok(()) } else { self.unexpected() }
    }

    fn run_of(&mut self, belongs: impl Fn(char) -> bool) -> &'a str {
        let (run, rest) = self.rest.split_at(self.rest.find(|c| !belongs(c)).unwrap_or(self.rest.len()));
        self.rest = rest;
        run
    }

    fn word(&mut self) -> Read<&'a str> {
        self.rest = self.rest.trim_start();
        match self.run_of(|c| c.is_alphanumeric() || c == '_' || c == '-') {
            "" => self.unexpected(),
            word => Ok(word),
        }
    }

    fn attribute(&mut self) -> Read<&'a str> {
        self.expect(".")?;
        self.word()
    }

    fn expression(&mut self) -> Read {
        self.scope.nested(|| {
            let condition = self.binary(0)?;
            if !self.eat("?") {
                return Ok(condition);
            }
            let yes = self.expression()?;
            self.expect(":")?;
            let no = self.expression()?;
            Ok(condition.and_then(|value| if functions::truth(&value)? { yes } else { no }))
        })
    }

    /// Operands joined by operators of this level or a tighter one.
    fn binary(&mut self, least: usize) -> Read {
        let mut left = self.operand()?;
        loop {
            let levels = OPERATORS.iter().enumerate().skip(least);
            let mut operators =
                levels.flat_map(|(level, names)| names.iter().map(move |name| (level, *name)));
            let Some((level, name)) = operators.find(|(_, name)| self.eat(name)) else { return Ok(left) };
            let right = self.scope.nested(|| self.binary(level + 1))?;
            left = all([left, right]).and_then(|both| functions::operate(name, &both[0], &both[1]));
        }
    }

    fn operand(&mut self) -> Read {
        if self.eat("!") {
            let right = self.scope.nested(|| self.operand())?;
            return Ok(right.and_then(|right| functions::truth(&right)).map(|truth| Value::Bool(!truth)));
        }
        if self.eat("-") {
            let right = self.scope.nested(|| self.operand())?;
            return Ok(right.and_then(|right| functions::operate("-", &Value::from(0), &right)));
        }
        let mut value = self.primary()?;
        loop {
            let key = if self.eat(".") {
                Ok(self.word()?.into())
            } else if self.eat("[") {
                let key = self.expression()?;
                self.expect("]")?;
                key
            } else {
                return Ok(value);
            };
            value = value.and_then(|value| functions::index(value, &key?));
        }
    }

    fn primary(&mut self) -> Read {
        if self.eat("(") {
            let value = self.expression()?;
            return self.expect(")").map(|()| value);
        } else if self.eat("[") {
            return Ok(all(self.list("]")?).map(Value::Array));
        } else if self.eat("{") {
            return self.object();
        } else if self.eat("\"") {
            return self.quoted();
        } else if self.rest.starts_with(|c: char| c.is_ascii_digit()) {
            return Ok(functions::number(&self.run_of(|c| c.is_ascii_digit() || c == '.').into())
                .and_then(functions::from_number));
        }
        Ok(match self.word()? {
            "true" => Ok(true.into()),
            "false" => Ok(false.into()),
            "null" => Ok(Value::Null),
            "vars" | "var" => self.scope.variable(self.attribute()?),
            "module" => self.scope.output(self.attribute()?, self.attribute()?),
            name if self.eat("(") => functions::call(name, self.list(")")?, self.scope),
            module => self.scope.output(module, self.attribute()?),
        })
    }

    fn list(&mut self, end: &str) -> Read<Vec<Outcome>> {
        let mut items = Vec::new();
        while !self.eat(end) {
            items.push(self.expression()?);
            if !self.eat(",") {
                self.expect(end)?;
                break;
            }
        }
        Ok(items)
    }

    fn object(&mut self) -> Read {
        let mut items = Vec::new();
        while !self.eat("}") {
            items.push(if self.rest.starts_with(['"', '(']) {
                self.primary()?
            } else {
                Ok(self.word()?.into())
            });
            if !self.eat("=") {
                self.expect(":")?;
            }
            items.push(self.expression()?);
            self.eat(",");
        }
        let field = |pair: &[Value]| Ok((text_of(&pair[0])?, pair[1].clone()));
        Ok(all(items).and_then(|items| items.chunks(2).map(field).collect::<Outcome<_>>()).map(Value::Object))
    }

    fn quoted(&mut self) -> Read {
        const ESCAPES: [(&str, &str); 6] =
            [("\\n", "\n"), ("\\t", "\t"), ("\\\"", "\""), ("\\\\", "\\"), ("$${", "${"), ("$", "$")];
        let mut parts = Vec::new();
        loop {
            let plain = self.run_of(|c| !"\"\\$".contains(c));
            parts.extend((!plain.is_empty()).then(|| Ok(plain.into())));
            if self.eat("\"") {
                return Ok(joined(parts));
            } else if self.eat("${") {
                parts.push(self.expression()?);
                self.expect("}")?;
            } else if let Some((_, meant)) = ESCAPES.iter().find(|(written, _)| self.eat(written)) {
                parts.push(Ok((*meant).into()));
            } else {
                return self.unexpected();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    fn value(text: &str) -> Outcome {
        let variables = json!({
            "n": 4, "region": "us-east1", "zone": "$(vars.region)-b", "unset": null, "todo": "<name>",
            "sizes": {"big": [8, 16]}, "ping": "$(vars.pong)", "pong": "$(vars.ping)$(vars.ping)",
        });
        interpolate(text, &Scope::new(variables.as_object().unwrap().clone()))
    }

    #[test]
    fn values_keep_their_types_and_text_is_filled_in() {
        for (text, expected) in [
            ("$(vars.n)", json!(4)),
            ("((var.n))", json!(4)),
            ("$(!\"true\")", json!(false)),
            ("n$(vars.n)-$(vars.zone)", json!("n4-us-east1-b")),
            ("\\$(vars.n) costs $5", json!("$(vars.n) costs $5")),
            ("$(1 + vars.n * 2 - 6 / -2 - 1)", json!(11)),
            ("$(vars.sizes.big[1] > 8 && !false ? \"a)${vars.n}\" : net.link)", json!("a)4")),
            ("$(merge({a = 1, \"b\": 2},\n {b = max(3, vars.n)}))\n", json!({"a": 1, "b": 4})),
            ("$(flatten([[1], concat([2], vars.sizes[\"big\"]),]))", json!([1, 2, 8, 16])),
            ("$(format(\"%s-%d\", lower(\"C2\"), try(vars.sizes.small, 30)))", json!("c2-30")),
        ] {
            assert_eq!(value(text), Ok(expected), "{text}");
        }
    }

    #[test]
    fn what_has_no_value_says_why() {
        let names = ["nowhere", "todo", "unset"].map(String::from).into();
        assert_eq!(value("$(vars.unset)-$(max(vars.todo, vars.nowhere))"), Err(Unknown::Variables(names)));
        for (text, reason) in [
            ("$(net.link)", "until the blueprint is deployed"),
            ("$(try(net.link, 1))", "until the blueprint is deployed"),
            ("$(vars.ping)", "refers to itself"),
            ("$(vars.n", "not closed"),
            ("$(1 / 0)", "not a finite number"),
            (&format!("$({}", "(".repeat(100_000)), "limit of 64"),
            (&format!("$({}1)", "-".repeat(100_000)), "limit of 64"),
            (&format!("$({}\"aa\"{})", "replace(".repeat(30), ", \"a\", \"aaaa\")".repeat(30)), "2 MiB"),
        ] {
            assert!(matches!(value(text), Err(Unknown::Because(said)) if said.contains(reason)), "{reason}");
        }
    }

    #[test]
    fn fuzz_blueprint_expressions() {
        let samples = [
            "n$(vars.n)-$(vars.zone) \\$(x) $(1 + vars.n * 2 - 6 / -2 % 5)",
            "$(vars.sizes.big[1] > 8 && !false ? \"a)${vars.n}\" : net.link)",
            "((merge({a = 1, \"b\": 2}, {b = max(3, element(flatten([[1], vars.sizes.big]), 2))})))",
            "$(format(\"%s-%d\", substr(replace(lower(\"C2é\"), \"c\", \"n\"), 0, 3), try(vars.sizes.small, 30)))",
        ];
        crate::fuzz::run_on_text("blueprint-expressions", &samples, |text| value(text).is_ok());
    }

    const TOKENS: &str = "$( $( ) ) ( (( )) [ ] { } \" ${ $${ \\ , . : = ? ! - + * / % == <= && || 0 1 9e9 1.5 é \n \
        vars vars.n vars.ping vars.sizes big module net.link true null try( join( replace( format( \"%s\" substr( \
        element( lookup( merge( flatten( split( max( \"\" []";

    fn token() -> impl Strategy<Value = &'static str> {
        prop::sample::select(TOKENS.split(' ').collect::<Vec<_>>())
    }

    /// Token soup seldom parses, so these reach the functions.
    fn well_formed() -> impl Strategy<Value = String> {
        let leaves =
            vec!["0", "-3", "1.5", "99999999999999999999", "\"\"", "\"é%s%\"", "[]", "null", "vars.sizes"];
        prop::sample::select(leaves).prop_map(String::from).prop_recursive(4, 24, 4, |inner| {
            let name = prop::sample::select(functions::NAMES.split(' ').collect::<Vec<_>>());
            prop_oneof![
                (name, prop::collection::vec(inner.clone(), 0..4))
                    .prop_map(|(name, arguments)| format!("{name}({})", arguments.join(","))),
                (inner.clone(), prop::sample::select(OPERATORS.concat()), inner.clone())
                    .prop_map(|(left, name, right)| format!("({left} {name} {right})")),
                (inner.clone(), inner).prop_map(|(item, key)| format!("[{item}][{key}]")),
            ]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn any_text_ends_with_a_value_or_a_reason(tokens in prop::collection::vec(token(), 0..40)) {
            let outcome = value(&format!("$({}", tokens.concat()));
            prop_assert!(outcome.is_err() || tokens.iter().any(|token| token.contains(')')));
        }

        #[test]
        fn a_well_formed_expression_is_always_read(text in well_formed()) {
            let outcome = value(&format!("$({text})"));
            let unread = matches!(&outcome, Err(Unknown::Because(said)) if said.contains("the expression"));
            prop_assert!(!unread, "{:?}", outcome);
        }
    }
}
