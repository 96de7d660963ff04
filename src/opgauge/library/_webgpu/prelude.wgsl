{# Every shader starts with this prelude, which enables its dtype and numbers its workgroups. #}
{% if scalar == "f16" %}
enable f16;
{% endif %}

// The last row of workgroups may have a few too many, so every shader checks its bounds.
fn workgroup_index(id: vec3<u32>) -> u32 {
    return id.y * {{ across }}u + id.x;
}
