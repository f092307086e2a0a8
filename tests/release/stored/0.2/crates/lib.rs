use pyo3_ffi::*;

#[no_mangle]
pub unsafe extern "C" fn PyInit__tiny() -> *mut PyObject {
    let definition = Box::leak(Box::new(std::mem::zeroed::<PyModuleDef>()));
    definition.m_base = PyModuleDef_HEAD_INIT;
    definition.m_name = c"_tiny".as_ptr();
    PyModuleDef_Init(definition)
}
