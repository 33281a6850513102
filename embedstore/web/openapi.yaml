openapi: 3.1.0
info: {title: embedstore, version: "1"}
security: [{token: []}]
paths:
  /health:
    get:
      summary: Answers once the model is loaded.
      security: []
      responses: {"200": {description: The server is ready.}}
  /api/search:
    get:
      summary: The stored images nearest to a text.
      parameters:
        - {name: q, in: query, required: true, schema: &text {type: string, maxLength: 1000}}
        - {name: top_k, in: query, schema: &hits {type: integer, minimum: 1, maximum: 1000, default: 10}}
        - {name: filters, in: query, content: {application/json: {schema: {$ref: "#/components/schemas/Filters"}}}}
      responses: &found
        "200":
          description: The hits, best first. The store's own columns follow these.
          content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Hit"}}}}
        default: {$ref: "#/components/responses/Refusal"}
    post:
      summary: The stored images nearest to a text, some uploads and a stored image together.
      requestBody:
        content:
          application/json:
            schema:
              type: object
              properties:
                q: *text
                like: &like {type: string, description: The uri of a stored image.}
                top_k: *hits
                filters: {$ref: "#/components/schemas/Filters"}
          multipart/form-data:
            schema:
              type: object
              properties:
                image: &images {type: array, maxItems: 64, items: {type: string, format: binary}}
                q: *text
                like: *like
                top_k: *hits
                filters: {$ref: "#/components/schemas/Filters"}
            encoding: {filters: {contentType: application/json}}
      responses: *found
  /api/classify:
    post:
      summary: The nearest class of each upload.
      requestBody: &uploads
        required: true
        content:
          multipart/form-data:
            schema:
              type: object
              required: [image]
              properties:
                image: *images
                top_k: {type: integer, minimum: 1, maximum: 1000, default: 5}
                min_probability: {type: number, minimum: 0, maximum: 1, description: "To tag, it must be above 0 and below 1."}
      responses:
        "200":
          description: A row for each image, in order.
          content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Prediction"}}}}
        default: {$ref: "#/components/responses/Refusal"}
  /api/tag:
    post:
      summary: All the classes that each upload shows.
      requestBody: *uploads
      responses:
        "200":
          description: A row for each image, in order.
          content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Tags"}}}}
        default: {$ref: "#/components/responses/Refusal"}
components:
  securitySchemes:
    token: {type: http, scheme: bearer}
  responses:
    Refusal:
      description: 400 for a mistake, 401 without the token, 413 beyond a limit, and 503 when the server is busy.
      content: {application/json: {schema: {type: object, properties: {error: {type: string}}}}}
  schemas:
    Filters:
      type: array
      maxItems: 64
      items:
        type: object
        required: [column, op, value]
        properties:
          column: {type: string}
          op: {enum: ["=", "!=", "<", "<=", ">", ">=", contains, in]}
          value:
            description: A list for the op `in`, and one value for any other.
            type: [string, number, boolean, "null", array]
            items: {type: [string, number, boolean, "null"]}
            maxItems: 1000
    Hit:
      type: object
      properties:
        query: {type: integer}
        score: {type: number}
        path: {type: string}
        label: &word {type: [string, "null"]}
        uri: {type: string}
        probability: &number {type: [number, "null"]}
        box: {type: [array, "null"], items: {type: number}, description: Only if the store has regions.}
    Prediction:
      type: object
      properties:
        prediction: *word
        score: *number
        probability: *number
        top_k: &candidates
          type: [array, "null"]
          items: {type: object, properties: {id: {type: string}, score: {type: number}, probability: {type: number}}}
        accepted: {type: boolean}
        reason: *word
        error: &error {type: [string, "null"], description: Why the image has no answer.}
    Tags:
      type: object
      properties:
        tags: {type: [array, "null"], items: {type: string}}
        tag_probabilities: {type: [array, "null"], items: {type: number}}
        top_k: *candidates
        error: *error
