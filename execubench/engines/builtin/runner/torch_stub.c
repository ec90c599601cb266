// Stands in for torch's libraries, so that the wheel's unmodified library of LLM kernels loads without them.
//
// When it is loaded, that library registers each kernel twice: with ExecuTorch, and with PyTorch's dispatcher. These
// functions swallow the second registration. No kernel calls torch, and every other torch function is left undefined,
// so a call would end in the loader's "symbol lookup error" and never in a wrong result.
//
// The torch::Library objects are never constructed, so the process must end without running their destructors.

#define SYMBOL(mangled_name) __asm__(mangled_name)

// c10::FunctionSchema has 120 bytes. One that is all zeros is safe to move and to destroy.
typedef struct {
  void* words[15];
} FunctionSchema;

// c10::UndefinedTensorImpl::_singleton. Only its address is used.
char undefined_tensor[512] SYMBOL("_ZN3c1019UndefinedTensorImpl10_singletonE");

// torch::Library::Library
void construct_library(void) SYMBOL(
    "_ZN5torch7LibraryC1ENS0_4KindENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEESt8optionalIN3c1011DispatchKeyEE"
    "PKcj");
void construct_library(void) {}

// torch::Library::_def
void* define_operator(void* library) SYMBOL(
    "_ZNR5torch7Library4_defEON3c1014FunctionSchemaEPNS1_12OperatorNameERKSt6vectorINS_10headeronly3TagESaIS8_EENS_17_"
    "RegisterOrVerifyE");
void* define_operator(void* library) {
  return library;
}

// torch::Library::_impl
void* implement_operator(void* library) SYMBOL("_ZNR5torch7Library5_implEPKcONS_11CppFunctionENS_17_RegisterOrVerifyE");
void* implement_operator(void* library) {
  return library;
}

// torch::CppFunction::~CppFunction
void destroy_function(void) SYMBOL("_ZN5torch11CppFunctionD1Ev");
void destroy_function(void) {}

// torch::jit::parseSchema
FunctionSchema parse_schema(void)
    SYMBOL("_ZN5torch3jit11parseSchemaERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEEb");
FunctionSchema parse_schema(void) {
  return (FunctionSchema){0};
}

// c10::detail::infer_schema::make_function_schema
FunctionSchema infer_schema(void)
    SYMBOL("_ZN3c106detail12infer_schema20make_function_schemaENS_8ArrayRefINS1_11ArgumentDefEEES4_");
FunctionSchema infer_schema(void) {
  return (FunctionSchema){0};
}
