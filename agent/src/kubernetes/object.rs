//! An object of the API server, read so that nothing in one can make a whole list unreadable.

use std::borrow::Cow;
use std::fmt;

use kube::Resource;
use kube::api::{ApiResource, ObjectMeta, TypeMeta};
use kube::core::DynamicResourceScope;
use serde::de::{
    DeserializeOwned, DeserializeSeed, Error, IgnoredAny, MapAccess, SeqAccess, Visitor,
};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

/// On the API's copy of a static pod, the id by which its node knows it.
pub const MIRROR: &str = "kubernetes.io/config.mirror";
/// Far below all that has a meaning here. The API server takes 10,000 levels, and serde_json 128.
const DEEPEST: u8 = 32;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(bound(deserialize = "S: DeserializeOwned, T: DeserializeOwned"))]
pub struct Object<S, T> {
    #[serde(flatten)]
    types: Option<TypeMeta>,
    #[serde(deserialize_with = "slim")]
    pub metadata: ObjectMeta,
    #[serde(deserialize_with = "shallow")]
    pub spec: S,
    #[serde(default, deserialize_with = "shallow")]
    pub status: Option<T>,
}

fn slim<'de, D: Deserializer<'de>>(input: D) -> Result<ObjectMeta, D::Error> {
    let mut fields: Map<String, Value> = shallow(input)?;
    // An object's author can write these, down to a date that the library cannot hold.
    fields.retain(|key, _| !matches!(key.as_str(), "managedFields" | "ownerReferences"));
    let mut metadata = ObjectMeta::deserialize(fields).map_err(Error::custom)?;
    metadata.annotations.iter_mut().for_each(|all| all.retain(|key, _| key == MIRROR));
    Ok(metadata)
}

fn shallow<'de, D: Deserializer<'de>, T: DeserializeOwned>(input: D) -> Result<T, D::Error> {
    T::deserialize(Levels(DEEPEST).deserialize(input)?).map_err(Error::custom)
}

/// Reads so many levels of a value, and puts a remark in place of the rest.
#[derive(Clone, Copy)]
struct Levels(u8);

impl<'de> DeserializeSeed<'de> for Levels {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<Value, D::Error> {
        match self.0.checked_sub(1) {
            Some(left) => input.deserialize_any(Self(left)),
            // Skipping has no limit.
            None => IgnoredAny::deserialize(input).map(|_| "nested too deeply".into()),
        }
    }
}

macro_rules! scalars {
    ($($visit:ident($kind:ty)),*) => {
        $(fn $visit<E>(self, value: $kind) -> Result<Value, E> {
            Ok(value.into())
        })*
    };
}

impl<'de> Visitor<'de> for Levels {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("JSON")
    }

    scalars!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| list.next_element_seed(self).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let key = std::marker::PhantomData::<String>;
        std::iter::from_fn(|| map.next_entry_seed(key, self).transpose()).collect()
    }
}

impl<S, T> Resource for Object<S, T> {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(kind: &ApiResource) -> Cow<'_, str> {
        kind.kind.as_str().into()
    }

    fn group(kind: &ApiResource) -> Cow<'_, str> {
        kind.group.as_str().into()
    }

    fn version(kind: &ApiResource) -> Cow<'_, str> {
        kind.version.as_str().into()
    }

    fn plural(kind: &ApiResource) -> Cow<'_, str> {
        kind.plural.as_str().into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
