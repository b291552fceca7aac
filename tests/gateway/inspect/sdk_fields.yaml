# What test_sdk_types.py found in the SDKs, and needs no case there.

# These cost no more than their bytes and the limit on the reply, or count only inside a field
# that has a case: a hosted tool's settings are covered by `tools`.
fields:
  anthropic: >
    active allowed_callers allowed_domains allowed_tools authorization_token betas bill_to
    billing_policy block_binding blocked_domains cache_control caching caller category citations
    cited_text city clear_at clear_at_least clear_tool_inputs client_tool_results close_tab configs
    content context context_management country cursor_position default_config defer_loading
    definition description diagnostics disable_parallel_tool_use display display_height_px
    display_number display_width_px document_index document_title double_click download_id
    eager_input_streaming effort enable_zoom enabled encrypted_content encrypted_index
    encrypted_stdout end_block_index end_char_index end_page_number error error_code error_message
    exclude_tools fallback_credit_token file_type file_upload find form_input format from from_
    get_page_text hold_key hover id inference_geo input input_examples input_schema instructions
    is_error is_file_update javascript_exec keep key left_click left_click_drag left_mouse_down
    left_mouse_up lines list_tabs max_characters max_content_tokens max_uses max_wait_seconds
    mcp_server_name media_type messages metadata middle_click mode mouse_move name navigate
    new_lines new_start new_tab num_lines old_lines old_start output_config oversized_image page_age
    path pause_after_compaction prefix_mismatch_behavior previous_message_id properties read_console
    read_network read_page region remaining required response_inclusion resumption retrieved_at
    return_code right_click role schema screenshot scroll scroll_to search_result_index server_name
    server_timeout_minutes server_tool_results service_tier signature size_bytes skill_id source
    speed start_block_index start_char_index start_line start_page_number state_changes status
    stderr stdout stop_reason stop_sequences stream strict switch_tab system tab_id tabs task_budget
    text thinking timezone title to tool tool_changes tool_choice tool_configuration tool_id
    tool_name tool_references tool_use_id toolset_name total total_lines transformations trigger
    triple_click ttl type url_sources use_cache user_id user_input user_location user_profile_id
    value version wait workspace_id zoom
  openai: >
    access_programs acknowledged_safety_checks action actions add agent agent_name allowed_callers
    allowed_domains allowed_tools always annotations approval_request_id approve approximate
    arguments async attributes audio author authorization background background_options betas button
    bytes call_id caller caller_id caption categories city code command commands compact_threshold
    comparison_response_id completion_window complexity compression connector_id container content
    context context_compression continuation_id country crop current_time custom cyber deadline
    defer_loading definition description detail diff dimensions display_height display_width domain
    domain_secrets duration_seconds effort embedding_weight enabled encoding_format
    encrypted_content end_index end_seconds env environment error execution exit_code experimental
    external_web_access file filename filters fingerprint format fps frame_count frame_duration_ms
    frames frequency_penalty function function_call functions generate_summary grammar has_audio
    headers height hybrid_search image image_height image_settings image_width include
    include_obfuscation include_usage index input input_audio input_fidelity input_image_mask
    input_schema input_tokens instructions json_schema key keys logit_bias logprob logprobs logs
    max_concurrent_subagents max_num_results max_output_length max_results max_tool_calls media_type
    memory_limit message messages metadata modalities moderation moderation_details moderation_stage
    name namespace network_policy never operation outcome output output_compression output_format
    output_schema output_tokens outputs parallel_tool_calls param parameters partial_images path
    pattern pending_safety_checks persistent personality phase policy presence_penalty prewarm
    prompt_cache_breakpoint prompt_cache_key prompt_cache_options prompt_cache_retention quality
    queries query ranker ranking_options read_only reason reasoning reasoning_effort
    reasoning_tokens recipient reference refusal region remove replace require_approval
    response_format result results revised_prompt role routing_key safety_identifier sample_rate
    schema score score_threshold scroll_x scroll_y search_content_types search_context_size seed
    server_description server_label server_url service_tier size skills snippet source source_fps
    source_website_url sources start_index start_seconds status stderr stdout stop store stream
    stream_options strict summary svg svg_usage syntax temperature text text_weight thumbnail_height
    thumbnail_url thumbnail_width timeout_ms timestamp_seconds timezone title token tool_call_id
    tool_calls tool_choice tool_names top_logprobs top_p total_tokens truncation ttl tunnel_id type
    user user_location value variables vector_store_ids verbosity version video_id voice width
    working_directory x y
  gemini: >
    access_token adaptation_phrases additional_properties aiohttp_client allowed_function_names
    alpha any_of api_auth api_key api_key_config api_key_secret api_key_secret_version
    api_key_string api_spec api_version args aspect_ratio async_client_args attempts audio
    audio_metadata audio_timestamp audio_track_extraction audio_transcription
    audio_transcription_config auth_config auth_type auto_truncate automatic_continuation
    automatic_function_calling background base_url base_url_resource_scope behavior bit_rate
    blocking_confidence bool_value cache_control category client_args code code_execution
    code_execution_result compression_quality computer_use consent_audio content_layers create_time
    credential_secret custom_configs custom_vocabulary data_store data_store_specs datastore default
    defs delivery description details diarization disable disable_attribution
    disabled_safety_policies display_name document_metadata document_ocr duration
    dynamic_retrieval_config dynamic_threshold echo_target_language elastic_search_params
    enable_affective_dialog enable_data_retention enable_enhanced_civic_answers
    enable_prompt_injection_detection enable_widget enable_zero_data_retention end_offset end_page
    end_time endpoint engine enterprise_web_search enum environment error exa_ai_search example
    exclude_domains excluded_predefined_functions executable_code exp_base expiration_time
    external_api extra_body feature_selection_preference file_data file_search
    file_search_store_names filter finished format fps frequency_penalty function_call
    function_calling_config function_declarations function_response generation_config
    generation_output_config google_maps google_search google_search_retrieval
    google_service_account_config grounding_types headers http_basic_auth_config
    http_element_location http_options http_status_codes httpx_async_client httpx_client
    hybrid_search id id_token ignore_call_history image image_config image_metadata
    image_output_options image_search image_size include_server_side_tool_invocations
    include_thoughts index initial_delay inline_data items jitter jsonSchema json_path labels
    language language_auto language_code language_codes language_hints lat_lng latitude level
    llm_ranker logprobs longitude manual_mode max_delay max_items max_length max_properties
    max_results maximum maximum_remote_calls media_processing media_resolution message
    metadata_filter method mime_type min_items min_length min_properties minimum mode
    model_armor_config model_routing_preference multi_speaker_voice_config name null_value nullable
    num_hits num_tokens number_value oauth_config oidc_config outcome output
    output_compression_quality output_dimensionality output_mime_type parallel_ai_search parameters
    parameters_json_schema part_metadata partial_args parts pattern person_generation places
    prebuilt_voice_config presence_penalty prominent_people properties property_ordering rag_corpora
    rag_corpus rag_file_ids rag_resources rag_retrieval_config rank_service ranking ref
    reference_type replicated_voice_config required resolution response response_format
    response_json_schema response_logprobs response_mime_type response_modalities response_schema
    retrieval retrieval_config retry_options role routing routing_config safety_settings sample_rate
    scheduling search_template search_types seed service_account service_tier sha256_hash
    sheet_index should_return_http_response signature similarity_top_k simple_search_params
    size_bytes source source_text speaker speaker_label speaker_voice_configs speech_config
    speech_metadata spreadsheet_metadata sse_read_timeout start_offset start_page start_time state
    stop_sequences store store_context stream_function_call_arguments streamable_http_transport
    string_value style system_instruction target_language_code task task_type temperature
    terminate_on_close text text_normalization thinking_budget thinking_config thinking_level
    thought thought_signature threshold time_range_filter timeout title tool_call tool_config
    tool_name tool_response tool_type top_k top_p translation_config type update_time url_context
    vector_distance_threshold vector_similarity_threshold vertex_ai_search vertex_rag_store video
    video_metadata visible_cells voice voice_config voice_consent_signature voice_name
    voice_sample_audio web_search will_continue word word_timestamp words

# The types of OpenAI's input items that can have an id.
items:
  loaded-by-id: >
    code_interpreter_call compaction file_search_call image_generation_call item_reference
    mcp_approval_request mcp_call mcp_list_tools reasoning
  carried: >
    additional_tools agent_message apply_patch_call apply_patch_call_output clock_call
    clock_call_output compaction_trigger computer_call computer_call_output configuration_update
    current_time_reminder custom custom_tool_call custom_tool_call_output function function_call
    function_call_output local_shell_call local_shell_call_output mcp_approval_response message
    multi_agent_call multi_agent_call_output program program_output reasoning_deadline shell_call
    shell_call_output tool_search_call tool_search_output video_metadata_call
    video_metadata_call_output video_read_call video_read_call_output web_search_call

# The providers' hosts that serve no model.
other-hosts: >
  auth.openai.com developers.openai.com
  docs.anthropic.com example-resource.azure.openai.com fonts.googleapis.com
  foo.mtls.sandbox.googleapis.com foo.sandbox.googleapis.com help.openai.com management.azure.com
  mtls.auth.openai.com mtls.googleapis.com platform.claude.com platform.openai.com
  www.googleapis.com
