TABLES = {
    "frameworks/mindspore.py": {
        "mindspore.train.callback._callback": "CallbackManager",
        "mindspore.train.serialization": "_exec_save",
    }
}
