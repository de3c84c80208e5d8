from peewee import Model

from tickwork.store import models

MODELS = [each for each in vars(models).values() if isinstance(each, type) and Model in each.__bases__]
TYPES = {"INT": "INTEGER", "TEXT": "TEXT", "FLOAT": "REAL", "BLOB": "BLOB"}


def test_each_model_has_all_the_columns_of_its_table(scheduler):
    db = scheduler.state.store.db
    stored = {
        table: {each.name: (each.data_type, each.null and not each.primary_key) for each in db.get_columns(table)}
        for table in (model._meta.table_name for model in MODELS)
    }
    assert stored == {
        model._meta.table_name: {each.name: (TYPES[each.field_type], each.null) for each in model._meta.sorted_fields}
        for model in MODELS
    }
