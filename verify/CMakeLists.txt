kconv_layer(verify PUBLIC kconv_convert)
