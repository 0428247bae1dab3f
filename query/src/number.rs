//! Numbers in answers: finite, no longer than they are precise, and whole where they can be.

use std::borrow::Cow;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A figure in an answer. NaN is written as null, and null is read back as NaN.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct Number(pub f64);

impl Number {
    /// A value as it was sampled. No metric is finer than a thousandth.
    pub(crate) fn sampled(value: f64) -> Self {
        Self::to_decimals(value, 3)
    }

    /// A mean or the like.
    pub(crate) fn derived(value: f64) -> Self {
        Self::to_decimals(value, 2)
    }

    /// For quantities that may be tiny, and must not round to a false 0.
    pub(crate) fn significant(value: f64, digits: i32) -> Self {
        Self::to_decimals(value, (digits - 1 - value.abs().log10().floor().clamp(-12.0, 12.0) as i32).max(0))
    }

    /// To the cent, and finer where it is small.
    pub(crate) fn money(value: f64) -> Self {
        if value < 1e4 { Self::significant(value, 6) } else { Self::derived(value) }
    }

    pub(crate) fn seconds(ms: i64) -> Self {
        Self(ms as f64 / 1000.0)
    }

    pub(crate) fn share(share: f64) -> Self {
        Self::significant(share, 4)
    }

    fn to_decimals(value: f64, decimals: i32) -> Self {
        let scale = 10f64.powi(decimals);
        Self((value * scale).round() / scale)
    }
}

/// Rounded down, as the live answers give it, once the noise of unit conversions is gone.
pub(crate) fn whole(value: f64) -> i64 {
    Number::to_decimals(value, 6).0.floor() as i64
}

impl Serialize for Number {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let is_whole = self.0.fract() == 0.0 && self.0.abs() < 1e15;
        if is_whole { serializer.serialize_i64(self.0 as i64) } else { serializer.serialize_f64(self.0) }
    }
}

impl<'de> Deserialize<'de> for Number {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(Option::deserialize(deserializer)?.unwrap_or(f64::NAN)))
    }
}

impl schemars::JsonSchema for Number {
    fn schema_name() -> Cow<'static, str> {
        "Number".into()
    }

    // JSON has no NaN, so one is written as null, and a strict client must not reject the whole answer for that.
    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({"type": ["number", "null"]})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_short_and_a_tiny_one_is_not_zero() {
        let numbers = [Number::sampled(0.93 * 100.0), Number::derived(49.996), Number::share(0.000_012_345_6)];
        assert_eq!(serde_json::to_string(&numbers).unwrap(), "[93,50,0.00001235]");
        assert_eq!(serde_json::to_string(&[Number::share(0.0), Number::derived(f64::NAN)]).unwrap(), "[0,null]");
        assert_eq!([whole(0.29 * 100.0), whole(300.999)], [29, 300]);
    }
}
