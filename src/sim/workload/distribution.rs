//! A quantity in a workload: a fixed value, or a distribution to draw it from.
//!
//! Only valid distributions can be built, and every draw is a whole number from 1 up.

use std::fmt;
use std::marker::PhantomData;

use rand::RngExt;
use rand_chacha::ChaCha8Rng;
use rand_distr::{Distribution as _, Exp1, StandardNormal};
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, DeserializeOwned, IntoDeserializer, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::time::Span;
use crate::world::NORMAL_P95;

const MAX_CHOICES: usize = 1000;
const MAX_WEIGHT: f64 = 1e12;
const FORMS: &str = "one value, { min, max }, { mean }, { median, p95 } or { choice, weights }";

/// What a distribution measures: a count, or a duration in seconds.
pub trait Quantity: DeserializeOwned + Copy + fmt::Display {
    const LEAST: Self;
    const MOST: Self;
    fn amount(self) -> f64;
}

impl Quantity for u32 {
    const LEAST: u32 = 1;
    const MOST: u32 = 10_000_000;
    fn amount(self) -> f64 {
        self.into()
    }
}

impl Quantity for Span {
    const LEAST: Span = Span::from_secs(1);
    const MOST: Span = Span::MAX;
    fn amount(self) -> f64 {
        self.secs_f64()
    }
}

/// Relative weights, as running sums.
#[derive(Clone, Debug)]
pub(super) struct Weights(Vec<f64>);

impl Weights {
    pub fn new(weights: impl IntoIterator<Item = f64>) -> Result<Weights, String> {
        let (mut sums, mut sum) = (Vec::new(), 0.0);
        for weight in weights {
            if !(0.0..=MAX_WEIGHT).contains(&weight) {
                return Err(format!("the weight {weight} is not between 0 and {MAX_WEIGHT:e}"));
            }
            sum += weight;
            sums.push(sum);
        }
        if sum > 0.0 { Ok(Weights(sums)) } else { Err("at least one weight must be above 0".into()) }
    }

    /// The entry that holds `fraction` of the total, and how far through that entry it lies.
    pub fn locate(&self, fraction: f64) -> (usize, f64) {
        let total = self.0[self.0.len() - 1];
        let target = (fraction * total).min(total.next_down());
        let index = self.0.partition_point(|&sum| sum <= target);
        let before = index.checked_sub(1).map_or(0.0, |previous| self.0[previous]);
        (index, (target - before) / (self.0[index] - before))
    }

    pub fn pick(&self, random: &mut ChaCha8Rng) -> usize {
        self.locate(random.random()).0
    }
}

#[derive(Clone, Debug)]
pub struct Distribution<T> {
    shape: Shape,
    least: u32,
    most: u32,
    quantity: PhantomData<T>,
}

#[derive(Clone, Debug)]
enum Shape {
    Fixed(f64),
    Uniform,
    Exponential { mean: f64 },
    LogNormal { median: f64, sigma: f64 },
    Choice { values: Vec<f64>, weights: Weights },
}

impl<T: Quantity> Distribution<T> {
    pub(super) fn draw(&self, random: &mut ChaCha8Rng) -> u32 {
        let amount = match &self.shape {
            Shape::Fixed(amount) => *amount,
            Shape::Uniform => return random.random_range(self.least..=self.most),
            Shape::Exponential { mean } => mean * exponential(random),
            Shape::LogNormal { median, sigma } => {
                let deviations: f64 = StandardNormal.sample(random);
                median * (sigma * deviations).exp()
            }
            Shape::Choice { values, weights } => values[weights.pick(random)],
        };
        (amount.round() as u32).clamp(self.least, self.most)
    }

    fn new(shape: Shape, least: Option<T>, most: Option<T>) -> Result<Distribution<T>, String> {
        let (least, most) = (least.unwrap_or(T::LEAST), most.unwrap_or(T::MOST));
        if checked(least)? > checked(most)? {
            return Err(format!("min ({least}) is above max ({most})"));
        }
        let [least, most] = [least, most].map(|bound| bound.amount().round() as u32);
        Ok(Distribution { shape, least, most, quantity: PhantomData })
    }

    fn fixed<E: de::Error>(value: T) -> Result<Distribution<T>, E> {
        checked(value)
            .and_then(|amount| Distribution::new(Shape::Fixed(amount), None, None))
            .map_err(E::custom)
    }
}

/// A draw of mean 1.
pub(super) fn exponential(random: &mut ChaCha8Rng) -> f64 {
    Exp1.sample(random)
}

fn checked<T: Quantity>(value: T) -> Result<f64, String> {
    if (T::LEAST.amount()..=T::MOST.amount()).contains(&value.amount()) {
        Ok(value.amount())
    } else {
        Err(format!("{value} is not between {} and {}", T::LEAST, T::MOST))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table<T> {
    min: Option<T>,
    max: Option<T>,
    mean: Option<T>,
    median: Option<T>,
    p95: Option<T>,
    choice: Option<Vec<T>>,
    weights: Option<Vec<f64>>,
}

impl<T: Quantity> Table<T> {
    fn validate(self) -> Result<Distribution<T>, String> {
        let shape = match (self.mean, self.median, self.p95, self.choice, self.weights) {
            (None, None, None, None, None) if self.min.is_some() && self.max.is_some() => Shape::Uniform,
            (Some(mean), None, None, None, None) => Shape::Exponential { mean: checked(mean)? },
            (None, Some(median), Some(p95), None, None) => {
                let ratio = checked(p95)? / checked(median)?;
                if ratio < 1.0 {
                    return Err(format!("p95 ({p95}) is below the median ({median})"));
                }
                Shape::LogNormal { median: median.amount(), sigma: ratio.ln() / NORMAL_P95 }
            }
            (None, None, None, Some(values), weights) => {
                let weights = weights.unwrap_or_else(|| vec![1.0; values.len()]);
                if !(1..=MAX_CHOICES).contains(&values.len()) || weights.len() != values.len() {
                    return Err(format!("choice needs 1 to {MAX_CHOICES} values, and as many weights"));
                }
                let values = values.into_iter().map(checked).collect::<Result<_, _>>()?;
                Shape::Choice { values, weights: Weights::new(weights)? }
            }
            _ => return Err(format!("these keys make no distribution; write {FORMS}")),
        };
        Distribution::new(shape, self.min, self.max)
    }
}

impl<'de, T: Quantity> Deserialize<'de> for Distribution<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Distribution<T>, D::Error> {
        deserializer.deserialize_any(ValueOrTable(PhantomData))
    }
}

struct ValueOrTable<T>(PhantomData<T>);

impl<'de, T: Quantity> Visitor<'de> for ValueOrTable<T> {
    type Value = Distribution<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(FORMS)
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<Self::Value, E> {
        T::deserialize(value.into_deserializer()).and_then(Distribution::fixed)
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<Self::Value, E> {
        T::deserialize(value.into_deserializer()).and_then(Distribution::fixed)
    }

    fn visit_str<E: de::Error>(self, value: &str) -> Result<Self::Value, E> {
        T::deserialize(value.into_deserializer()).and_then(Distribution::fixed)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
        Table::deserialize(MapAccessDeserializer::new(map))?.validate().map_err(de::Error::custom)
    }
}
