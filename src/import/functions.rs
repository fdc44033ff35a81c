//! Terraform's operators, and those of its functions that blueprints use for names and counts.

use serde_json::{Map, Value};

use super::scope::{Outcome, Scope, Unknown, all, because};

pub(super) const NAMES: &str = "ceil coalesce concat element flatten floor format join length lookup lower \
    max merge min replace split substr tolist tonumber toset tostring try upper";
const NO_ELEMENT: &str = "there is no element";

pub(super) fn text_of(value: &Value) -> Outcome<String> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        _ => because("it is not text"),
    }
}

pub(super) fn number(value: &Value) -> Outcome<f64> {
    let parsed = value.as_f64().or_else(|| value.as_str()?.parse().ok());
    parsed.filter(|number| number.is_finite()).map_or_else(|| because("it is not a number"), Ok)
}

pub(super) fn from_number(number: f64) -> Outcome {
    if !number.is_finite() {
        return because("the result is not a finite number");
    }
    Ok(if number.fract() == 0.0 && number.abs() < 1e15 { (number as i64).into() } else { number.into() })
}

/// The Toolkit's YAML reader takes only these, and Terraform converts the strings.
pub(super) fn truth(value: &Value) -> Outcome<bool> {
    let parsed = value.as_bool().or_else(|| value.as_str()?.parse().ok());
    parsed.map_or_else(|| because("it is not true or false"), Ok)
}

pub(super) fn whole(value: &Value) -> Outcome<u32> {
    let fits = |number: &f64| number.fract() == 0.0 && (0.0..=f64::from(u32::MAX)).contains(number);
    number(value)
        .ok()
        .filter(fits)
        .map_or_else(|| because("it is not a whole number of 0 or more"), |n| Ok(n as u32))
}

pub(super) fn items(value: &Value) -> Outcome<&[Value]> {
    value.as_array().map_or_else(|| because("it is not a list"), |items| Ok(items.as_slice()))
}

pub(super) fn fields(value: &Value) -> Outcome<Map<String, Value>> {
    value.as_object().cloned().map_or_else(|| because("it is not a map"), Ok)
}

pub(super) fn index(mut value: Value, key: &Value) -> Outcome {
    let found = match &mut value {
        Value::Array(items) => items.get_mut(whole(key)? as usize),
        other => other.get_mut(text_of(key)?),
    };
    found.map_or_else(|| because(format!("{NO_ELEMENT} {key}")), |found| Ok(found.take()))
}

pub(super) fn operate(name: &str, left: &Value, right: &Value) -> Outcome {
    match name {
        "==" | "!=" => return Ok(((left == right) == (name == "==")).into()),
        "&&" => return Ok((truth(left)? & truth(right)?).into()),
        "||" => return Ok((truth(left)? | truth(right)?).into()),
        _ => {}
    }
    let (left, right) = (number(left)?, number(right)?);
    match name {
        "<" => Ok((left < right).into()),
        ">" => Ok((left > right).into()),
        "<=" => Ok((left <= right).into()),
        ">=" => Ok((left >= right).into()),
        "+" => from_number(left + right),
        "-" => from_number(left - right),
        "*" => from_number(left * right),
        "/" => from_number(left / right),
        _ => from_number(left % right),
    }
}

pub(super) fn call(name: &str, arguments: Vec<Outcome>, scope: &Scope) -> Outcome {
    if !NAMES.split(' ').any(|known| known == name) {
        return because(format!("import does not know the function `{name}`"));
    }
    if name == "try" {
        // What is merely unknown here may have a value in the deployment, so it is not passed over.
        let absent = |outcome: &Outcome| matches!(outcome, Err(Unknown::Because(said)) if said.starts_with(NO_ELEMENT));
        let first = arguments.into_iter().find(|outcome| !absent(outcome));
        return first.unwrap_or_else(|| because("no argument of `try` has a value"));
    }
    let arguments = all(arguments)?;
    let numbers = || arguments.iter().map(number).collect::<Outcome<Vec<f64>>>();
    match (name, &arguments[..]) {
        ("ceil", [value]) => from_number(number(value)?.ceil()),
        ("floor", [value]) => from_number(number(value)?.floor()),
        ("tonumber", [value]) => from_number(number(value)?),
        ("max", _) => from_number(numbers()?.into_iter().fold(f64::NEG_INFINITY, f64::max)),
        ("min", _) => from_number(numbers()?.into_iter().fold(f64::INFINITY, f64::min)),
        ("coalesce", _) => {
            Ok(arguments.iter().find(|value| !value.is_null() && *value != "").cloned().unwrap_or_default())
        }
        ("concat", _) => Ok(arguments.iter().map(items).collect::<Outcome<Vec<_>>>()?.concat().into()),
        ("flatten", [list]) => Ok(flatten(list).into()),
        ("tolist" | "toset", [list]) => Ok(items(list)?.into()),
        ("element", [list, at]) => {
            index(list.clone(), &(whole(at)? as usize % items(list)?.len().max(1)).into())
        }
        ("length", [Value::Array(items)]) => Ok(items.len().into()),
        ("length", [Value::Object(fields)]) => Ok(fields.len().into()),
        ("length", [Value::String(text)]) => Ok(text.chars().count().into()),
        ("lookup", [map, key, default]) => Ok(fields(map)?.remove(&text_of(key)?).unwrap_or(default.clone())),
        ("merge", _) => {
            let maps = arguments.iter().filter(|map| !map.is_null()).map(fields);
            Ok(Value::Object(maps.collect::<Outcome<Vec<_>>>()?.into_iter().flatten().collect()))
        }
        (_, [first, rest @ ..]) => on_text(name, &text_of(first)?, rest, scope),
        _ => because(format!("`{name}` needs arguments")),
    }
}

fn on_text(name: &str, text: &str, rest: &[Value], scope: &Scope) -> Outcome {
    Ok(match (name, rest) {
        ("tostring", []) => text.into(),
        ("lower", []) => text.to_lowercase().into(),
        ("upper", []) => text.to_uppercase().into(),
        ("split", [whole]) if !text.is_empty() => text_of(whole)?.split(text).collect(),
        ("substr", [from, length]) => {
            let length = if *length == -1 { u32::MAX } else { whole(length)? };
            text.chars().skip(whole(from)? as usize).take(length as usize).collect::<String>().into()
        }
        ("join", [list]) => {
            scope.spend(text.len().saturating_mul(items(list)?.len()))?;
            items(list)?.iter().map(text_of).collect::<Outcome<Vec<_>>>()?.join(text).into()
        }
        // Between slashes, it would be a regular expression.
        ("replace", [Value::String(from), to]) if from.len() < 2 || !from.starts_with('/') => {
            let to = text_of(to)?;
            scope.spend(to.len().saturating_mul(text.matches(from.as_str()).count()))?;
            text.replace(from.as_str(), &to).into()
        }
        ("format", _) if text.matches('%').count() == rest.len() => {
            let mut pieces = text.split('%');
            let mut filled = pieces.next().unwrap_or_default().to_owned();
            for (piece, value) in pieces.zip(rest) {
                let Some(after) = piece.strip_prefix(['s', 'd', 'v']) else {
                    return because("import knows only %s, %d and %v in `format`");
                };
                filled += &(text_of(value)? + after);
            }
            filled.into()
        }
        _ => return because(format!("import cannot apply `{name}` to these arguments")),
    })
}

pub(super) fn flatten(value: &Value) -> Vec<Value> {
    value.as_array().map_or_else(|| vec![value.clone()], |items| items.iter().flat_map(flatten).collect())
}
