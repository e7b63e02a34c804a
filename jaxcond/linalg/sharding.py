def on_shards(function, outline, leaves):
    return function(*leaves)
